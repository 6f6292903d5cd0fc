"""Reverb's path to `shmreplay.reverb.structured_writer`."""

from shmreplay.reverb.structured_writer import (
    Condition,
    Config,
    Pattern,
    PatternTransform,
    ReferenceStep,
    StructuredWriter,
    constant_priority_fn,
    create_config,
    create_reference_step,
    infer_signature,
    pattern_from_transform,
    td_error,
    unpack_pattern,
)

__all__ = [
    "Condition",
    "Config",
    "Pattern",
    "PatternTransform",
    "ReferenceStep",
    "StructuredWriter",
    "constant_priority_fn",
    "create_config",
    "create_reference_step",
    "infer_signature",
    "pattern_from_transform",
    "td_error",
    "unpack_pattern",
]
