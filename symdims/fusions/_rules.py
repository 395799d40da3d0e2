"""This table lists the fusions by the names that `skip` takes. Later ones match what earlier ones emit."""

from symdims._rewriter.worklist import RuleSet
from symdims.fusions import _activations, _attention
from symdims.fusions._norms import norm, skip_norm
from symdims.fusions._rotary.rule import fuse_rotary

FUSIONS: RuleSet = {
    "layer_norm": [norm.fuse_layer_norm],
    "rms_norm": [norm.fuse_rms_norm],
    "group_norm": [norm.fuse_group_norm],
    "skip_layer_norm": [skip_norm.fuse_skip_layer_norm, skip_norm.split_skip_layer_norm],
    "skip_rms_norm": [skip_norm.fuse_skip_rms_norm, skip_norm.split_skip_rms_norm],
    "gelu": [_activations.fuse_gelu],
    "hard_swish": [_activations.fuse_hard_swish],
    "rotary": [fuse_rotary],
    "attention": _attention.RULES,
}
AFTER_PACKING: RuleSet = {"attention": _attention.LAST_RULES}
