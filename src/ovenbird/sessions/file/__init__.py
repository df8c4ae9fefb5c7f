"""The saved session. This format is released, so it must never change meaning.

This is version 3. Version 2 is the same without clips, and version 1 without pictures too. Integers are little-endian.
The file starts with the 16 bytes `OVENBIRD SESSION` and the version as a u32. Records follow, each a u64 length, that
many bytes, and a u32 CRC-32 of all the file so far without the earlier checksums. They are:

    1. the header: JSON, at most 256 MiB
    2. the tokens, as u32
    3. each picture's file, and then each clip's, as they were given
    4. blocks of the cache
    5. an empty one

The header's keys:

    model          `name`, and `digest`: the SHA-256 of each tensor in order of name, as the line `NAME TYPE BYTES` and
                   then its data; for a bundle, of its file
    adapter        the digest of the adapter's weights, or null
    settings       every setting; the seed is the whole random state
    conversation   `preamble`: the number of raw tokens before the first message
                   `messages`, `rendering`: the messages, and the settings with which the template rendered them
                   `prompted`: whether the template then opened the assistant's turn
                   `turn_start`, `turn`: the position at which that turn begins, and its message so far
                   `reply_start`, `constraints`: where an unfinished reply began, and the settings that constrain it
    pictures       their number. In a message, a picture is the part {"type": "picture", "number": N}
    clips          their number. A clip is the part {"type": "clip", "number": N}, numbered on from the pictures
    projector      the digest of the towers' weights, or null
    spans          for each tile of a picture among the tokens: its start, its length, the picture's number, the tile's
                   number, and its rows and columns of tokens. So for each window of a clip, which has 0 columns
    cache          `layout`: `graph`, the graph's digest, and `groups`. Each has `recurrent`, `window`, the float
                   `type`, and `arrays` as pairs of a name and the shape of one token's row or of the whole state
                   `stops`: the lengths, ascending, at which the cache can be resumed

The cache is stored in stretches, from 0 to the first stop, from there to the second, and so on. For each stretch, a
recurrent group has one block, with its state at the stretch's stop. Any other has its rows for the stretch, 128 to a
block. With a window, the rows begin no earlier than `stop - window + 1`, rounded down to a multiple of 32. A block is
the group's arrays one after another, in C order. Every value must be finite.
"""
