"""The model runner, which joins a model to the runtime. Language models, draft models and Whisper all start here."""
