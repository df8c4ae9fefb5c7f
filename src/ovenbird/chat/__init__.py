"""Conversations: messages into a prompt, and sampled tokens into a reply with its reasoning and tool calls."""
