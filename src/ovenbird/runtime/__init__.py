"""The engine proper: it turns many sequences of token ids into batched steps of one program.

Read it in this order: pages, sequence, prefix_cache, job, scheduler, step, driver. It knows no text and no files.
"""
