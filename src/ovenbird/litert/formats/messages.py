"""The fields that we use of Google's protobuf messages. The library skips the others."""

from functools import cache
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory

from ovenbird.formats.open_file import FileRange
from ovenbird.litert.formats.flat import damaged

# Each field is "number name type". A type is a scalar, or a message of this table; "*" marks a repeated field.
_MESSAGES = {
    # LiteRT-LM
    "LlmMetadata": "1 start Token, 2 stops *Token, 3 roles Roles, 4 sampler Sampler, 5 context int32, "
    "6 family Family, 7 template string, 9 suppressed Ids",
    "Family": "2 gemma3n Gemma3, 4 gemma3 Gemma3, 8 gemma4 Gemma4",
    "Gemma3": "1 image_start Token",
    "Gemma4": "1 image_start Token, 17 most_patches int32, 18 pooling int32",
    "Token": "1 sequence Ids, 2 text string",
    "Ids": "1 ids *int32",
    "Roles": "1 user Affixes, 2 assistant Affixes, 3 system Affixes",
    "Affixes": "1 prefix string, 2 suffix string",
    "Sampler": "1 kind int32, 2 top_k int32, 3 top_p float, 4 temperature float",
    "ExecutorMetadata": "1 executor Executor",
    "Executor": "2 caches *Cache, 3 masks Masks",
    "Cache": "3 name string, 6 kind int32, 7 time_axis int32, 8 least_length int32",
    "Masks": "1 global_kind int32, 2 local_kind int32, 3 window int32",
    # MediaPipe
    "LlmParameters": "1 transformer Transformer, 2 vocabulary_size int32, 4 start_id int32, 5 stop_texts *string, "
    "6 start_text string, 7 normalizations *int32, 8 prompt Prompt, 17 roles Prompts, 18 stop_ids *int32",
    "Prompts": "1 user Prompt, 2 assistant Prompt, 3 system Prompt",
    "Prompt": "1 preamble string, 2 prefix string, 3 suffix string",
    "Transformer": "3 width int32, 4 feed_forward_width int32, 5 head_size int32, 6 heads int32, 7 layers int32, "
    "9 kv_heads int32, 11 feed_forward FeedForward, 12 head Head, 16 attention Attention, "
    "19 local_layers_per_global int32, 32 global_rope_base float, 33 global_rope_scaling float",
    "FeedForward": "2 activation int32",
    "Head": "2 soft_cap float",
    "Attention": "3 mask int32, 4 soft_cap float, 5 scale int32, 6 window int32",
}
_MAX_MESSAGE_BYTES = 1 << 20


def parse(name: str, data: FileRange, source: object) -> Any:
    if len(data) > _MAX_MESSAGE_BYTES:
        raise damaged(source, f"its {name} takes {len(data):,} bytes, and the limit is {_MAX_MESSAGE_BYTES:,}")
    try:
        return message_class(name).FromString(data.read())
    except message.DecodeError as error:
        raise damaged(source, f"its {name} cannot be read") from error


def message_class(name: str) -> Any:
    return message_factory.GetMessageClass(_pool().FindMessageTypeByName(name))


@cache
def _pool() -> Any:
    kinds = descriptor_pb2.FieldDescriptorProto
    # This edition checks that strings are UTF-8, and tells a field that is zero from one that is absent.
    file = descriptor_pb2.FileDescriptorProto(name="litert", syntax="editions", edition=descriptor_pb2.EDITION_2023)
    for name, fields in _MESSAGES.items():
        described = file.message_type.add(name=name)
        for number, key, kind in map(str.split, fields.split(",")):
            label = kinds.LABEL_REPEATED if kind.startswith("*") else kinds.LABEL_OPTIONAL
            field = described.field.add(number=int(number), name=key, label=label)
            if (kind := kind.lstrip("*")) in _MESSAGES:
                field.type = kinds.TYPE_MESSAGE
                field.type_name = kind
            else:
                field.type = kinds.Type.Value(f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return pool
