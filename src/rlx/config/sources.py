"""Every model that a run starts from."""

from dataclasses import dataclass, replace

from rlx.config.schema import Config
from rlx.config.team import Agent
from rlx.models.config import ModelConfig, PromptConfig

VALUE, TEACHER, JUDGE, REWARD_MODEL = "value", "trainer.teacher", "judge", "reward_model"


@dataclass(frozen=True)
class Source:
    # The setting that names it.
    key: str
    model: ModelConfig
    # Whether it may be of another family than `model` says.
    any_family: bool = False
    # What it decodes in, if it is turned into a block-diffusion model.
    block_size: int = 4

    @property
    def is_made(self) -> bool:
        """Whether the prepare stage writes its weights."""
        return self.model.path is None or self.model.adapts


def comparator_role(agent: Agent) -> str:
    return f"{agent.name}.rival"


def sources(cfg: Config) -> dict[str, Source]:
    """By role: an agent's name, a comparator's, VALUE, TEACHER, JUDGE or REWARD_MODEL."""
    agents, preferences = cfg.agents(), cfg.trainer.preferences
    found = {}
    for agent in agents:
        inherited = (agent.model.path, agent.model.revision) == (cfg.model.path, cfg.model.revision)
        key = f"{'' if inherited else agent.key}model.path"
        found[agent.name] = Source(key, agent.model, block_size=agent.decoding.block_size)

    def like(agent: Agent, path: str, prompt: PromptConfig) -> ModelConfig:
        own = agent.model
        return ModelConfig(
            name=own.name, path=path, architecture=own.architecture, dtype=own.dtype, prompt=prompt
        )

    raw = PromptConfig(format="raw")
    if cfg.trainer.value.enabled and (path := cfg.trainer.value.path):
        # Adapted as the policy is, since it reads the same tokens.
        model = replace(agents[0].model, path=path, revision=None, prompt=raw)
        found[VALUE] = replace(found[agents[0].name], key="trainer.value.path", model=model)
    if cfg.trainer.has_teacher:
        model = replace(
            agents[0].model, path=cfg.trainer.teacher.path, revision=None, prompt=raw, adapted=False
        )
        found[TEACHER] = replace(found[agents[0].name], key="trainer.teacher.path", model=model)
    if cfg.trainer.method == "rlhf" and (path := preferences.reward_model.path):
        key = "trainer.preferences.reward_model.path"
        found[REWARD_MODEL] = Source(key, like(agents[-1], path, raw), any_family=True)
    if cfg.collects_pairs and preferences.comparator == "model":
        for index, agent in enumerate(agents):
            place = index % len(preferences.comparator_paths)
            model = like(agent, preferences.comparator_paths[place], agent.model.prompt)
            key = f"trainer.preferences.comparator_paths.{place}"
            found[comparator_role(agent)] = Source(key, model, any_family=True)
    if cfg.uses_judge and not cfg.judge.url:
        found[JUDGE] = Source("judge.model.path", cfg.judge.model)
    return found
