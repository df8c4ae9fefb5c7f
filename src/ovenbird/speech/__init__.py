"""Speech to text: audio in, log-mel, Whisper's decoding, subtitles out."""
