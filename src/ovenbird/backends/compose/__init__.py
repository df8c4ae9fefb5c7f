"""Programs that are made of other parts: one contiguous sequence behind pages, and one graph on two devices."""
