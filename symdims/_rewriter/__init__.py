"""Targets, plans and the editor that commits them: what simplifications and fusions share."""
