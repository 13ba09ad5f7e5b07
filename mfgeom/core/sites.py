"""Sites: the places in a block where activations are read and edited, and their hook names."""

from typing import Literal, TypeAlias, get_args

HOOK_NAME = "blocks.{layer}.hook_{site}"
StreamSite = Literal["resid_post", "resid_pre", "attn_out", "mlp_out"]
"""The sites whose vectors live in the residual stream. Any other is named by its path, such as `attn.hook_z`."""

STREAM_SITES = get_args(StreamSite)
Site: TypeAlias = StreamSite | str
_SHORT_NAMES = {
    "hook_in": "resid_pre",
    "hook_out": "resid_post",
    **{name: f"attn.hook_{name}" for name in ("q", "k", "v", "z", "result")},
    **{name: f"mlp.hook_{name}" for name in ("pre", "pre_linear", "post")},
}


def site_name(site: str) -> str:
    """One name for each site.

    >>> [site_name(site) for site in ("z", "hook_mlp_out", "blocks.{layer}.hook_out", "mlp.hook_post")]
    ['attn.hook_z', 'mlp_out', 'resid_post', 'mlp.hook_post']
    """
    path = site.removeprefix("blocks.{layer}.")
    if path not in _SHORT_NAMES:
        path = path.removeprefix("hook_")
    return _SHORT_NAMES.get(path, path)


def hook_pattern(site: str, hook_name: str = HOOK_NAME) -> str:
    """A hook point's name, with `{layer}` left to fill in."""
    if hook_name == HOOK_NAME and "." in site:
        return site if "{layer}" in site else "blocks.{layer}." + site
    return hook_name.replace("{site}", site)


def real_site(site: str, hook_name: str = HOOK_NAME) -> str:
    """The site that is really read, which a `hook_name` can overrule."""
    return site_name(hook_pattern(site, hook_name))
