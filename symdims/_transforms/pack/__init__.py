"""Packing runs the nodes that treat all tokens alike on the real tokens alone.

A position is *padded* where the mask holds its padding value, and *real* everywhere else. The packed
model computes every real position and a few padded ones, and *skips* the rest. Its tensors equal the
original's at the real positions and at those that a node picks.

    mask_search     finds the input that is the padding mask
    analysis        finds the nodes whose skipped positions reach no other position
    mask_proof      proves that the mask hides those positions
    score_bounds    bounds the scores that a mask has to outweigh
    padded_outputs  decides what an output holds at padded positions
    positions       plans the nodes that choose, at run time, which positions to compute
    indices         numbers those positions
    packer          plans the packed nodes
    attention_loop  plans an attention that runs on one row at a time
    apply           commits the plan and records it
"""
