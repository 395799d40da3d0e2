"""Every fusion, by the name that `skip` takes. Later ones match what earlier ones emit."""

from symdims._rewriter.worklist import RuleSet
from symdims.fusions import _attention, _gelu, _group_norm, _hard_swish, _norm, _rotary, _skip_norm, _skip_norm_parts

FUSIONS: RuleSet = {
    "layer_norm": [_norm.fuse_layer_norm],
    "rms_norm": [_norm.fuse_rms_norm],
    "group_norm": [_group_norm.fuse_group_norm],
    "skip_layer_norm": [_skip_norm.fuse_skip_layer_norm, _skip_norm_parts.split_skip_layer_norm],
    "skip_rms_norm": [_skip_norm.fuse_skip_rms_norm, _skip_norm_parts.split_skip_rms_norm],
    "gelu": [_gelu.fuse_activation],
    "hard_swish": [_hard_swish.fuse_hard_swish],
    "rotary": [_rotary.fuse_rotary],
    "attention": _attention.RULES,
}
