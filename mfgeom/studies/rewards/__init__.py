"""The analyses of `mfgeom rewards`, one module each. Each takes a `RewardStudy` and returns a `Section`."""

from mfgeom.studies.rewards import batteries, behaviour, causal, cosines, emotions, layers, lens

ANALYSES = {
    "behaviour": behaviour.analyse,
    "geometry": cosines.analyse,
    "glyph_matched": cosines.glyph_matched,
    "causal": causal.analyse,
    "layers": layers.analyse,
    "lens": lens.analyse,
    "emotions": emotions.analyse,
    "batteries": batteries.analyse,
}
