"""Reverb's patterns, and the writer that applies them. Also known as `structured`."""

from shmreplay.reverb.patterns import (
    Condition,
    Config,
    Pattern,
    PatternTransform,
    ReferenceStep,
    constant_priority_fn,
    create_config,
    create_reference_step,
    infer_signature,
    pattern_from_transform,
    td_error,
    unpack_pattern,
)
from shmreplay.reverb.structured_writer import StructuredWriter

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
