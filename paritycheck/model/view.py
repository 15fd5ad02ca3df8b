"""The ModelView: where a call's batch lies, and the role of each of its inputs."""

from typing import Literal, get_args

from msgspec import Struct
from msgspec.structs import replace

Role = Literal["latent", "timestep", "condition", "mask", "position"]
ROLES: tuple[Role, ...] = get_args(Role)
# The samples lie along the first or the second axis, are the items of lists, or are joined end to end.
Batch = Literal["first", "second", "list", "packed"]


class ModelView(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Sites that it does not list are conditions."""

    batch: Batch = "first"
    # The first latent is the one by which rows are paired. Others, such as a video's sound, have outputs of their own.
    latents: tuple[str, ...] = ()
    timesteps: tuple[str, ...] = ()
    masks: tuple[str, ...] = ()
    positions: tuple[str, ...] = ()
    # Unless the batch is the first axis: the inputs and outputs that capture cut into rows and recorded as if stacked.
    cut: tuple[str, ...] = ()
    # The outputs whose sign was turned round, to compare them with another implementation's.
    negated: tuple[str, ...] = ()
    # A role that could not be told, and the inputs that may have it.
    open_role: Role | None = None
    candidates: tuple[str, ...] = ()

    def role(self, site: str) -> Role:
        listed: dict[Role, tuple[str, ...]] = {
            "latent": self.latents,
            "timestep": self.timesteps,
            "mask": self.masks,
            "position": self.positions,
        }
        return next((role for role, sites in listed.items() if site in sites), "condition")

    def is_timestep(self, site: str) -> bool:
        return site in self.timesteps

    def with_timestep(self, site: str) -> "ModelView":
        return replace(self, timesteps=(site,), open_role=None, candidates=())

    def renamed(self, names: dict[str, str]) -> "ModelView":
        lists = ("latents", "timesteps", "masks", "positions", "cut", "candidates")
        return replace(self, **{name: tuple(names.get(site, site) for site in getattr(self, name)) for name in lists})
