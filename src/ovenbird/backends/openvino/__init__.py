"""The graph translated for OpenVINO's CPU, GPU and NPU plugins."""
