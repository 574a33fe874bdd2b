"""Step 3's four roles: which weights play the actor, the reference, the critic and the reward model."""

from argparse import Namespace
from functools import partial
from pathlib import Path

import torch

from common import backends, demo, dry_run, folder, memory, ranks, weights
from common.args import DTYPES, training_of
from common.chat import Chat
from common.dataset import Dataset
from common.engine import TrainedEngine
from common.errors import InputError
from common.experience import ExperienceMaker
from common.logs import Line, say, warn
from common.models import Critic, Policy
from common.reward_functions import load_reward_functions
from common.reward_models import RewardSource
from common.rollout import sample
from common.scorers import Scorer
from common.sources import Source
from common.tokens import Prompt


class Roles:
    """Settles and checks the roles without loading weights; `load` then builds the experience maker."""

    def __init__(self, args: Namespace) -> None:
        self.args, trusted = args, args.trust_remote_code
        _fill_in_default_models(args)
        self.actor = Source(args.actor_model_name_or_path, trusted)
        self.chat = self.critic_chat = Chat(self.actor, args.chat_template_kwargs)
        self.functions = load_reward_functions(args.reward_fn)
        self.reward: RewardSource | None = None
        self.critic: Source | None = None
        if args.reward_model_name_or_path:
            self.reward = RewardSource(Source(args.reward_model_name_or_path, trusted), self.chat)
            _warn_if_weak(args.reward_model_name_or_path)
        if args.adv_estimator == "gae":
            self.critic = self._choose_critic()
        self.critic_is_reward_model = bool(self.reward and self.critic is self.reward.source)
        self.one_body_for_both = self.critic_is_reward_model and args.critic_lora_dim > 0
        same_ids = self.reward.source if self.reward and self.reward.reads_actor_ids else None
        for source in filter(None, (self.actor, self.critic, same_ids)):
            tokens = args.max_prompt_seq_len + args.max_answer_seq_len
            source.check_context(tokens, "--max_prompt_seq_len plus --max_answer_seq_len")
        scorers = [fn.name for fn in self.functions] + ([self.reward.source.name] if self.reward else [])
        say(f"actor {self.actor.name}, critic {self.critic and self.critic.name}, scored by {', '.join(scorers)}")
        self._estimate_memory()

    def _choose_critic(self) -> Source:
        named, reward = self.args.critic_model_name_or_path, self.reward
        if reward and reward.chat and named in (None, reward.source.name) and reward.chat.has_tokens_of(self.chat):
            self.critic_chat = reward.chat
            return reward.source
        if not named:
            return self.actor
        source = Source(named, self.args.trust_remote_code)
        if not (hasattr(memory.skeleton(source), "score") and (chat := Chat(source)).has_tokens_of(self.chat)):
            raise InputError(
                f"The critic values the actor's tokens one by one, but {named} is not a causal model with the "
                "actor's tokenizer. Name it with --reward_model_name_or_path instead, and leave the critic out."
            )
        self.critic_chat = chat
        return source

    def _estimate_memory(self) -> None:
        args, actor, critic = self.args, training_of(self.args, "actor"), training_of(self.args, "critic")
        trained = [(self.actor, actor)] + ([(self.critic, critic)] if self.critic else [])
        frozen = [] if actor.lora_dim else [self.actor]
        frozen += [self.reward.source] if self.reward and not self.one_body_for_both else []
        memory.estimate(args, trained, frozen, args.max_prompt_seq_len + args.max_answer_seq_len)

    def dry_run(self, data: Dataset[Prompt]) -> None:
        for function in self.functions:
            say(f"{function.name} scores a trial answer {function(data.train[:1], ['A trial answer.'])[0]:g}")
        dry_run.describe(data, self.chat)

    def load(self, data: Dataset[Prompt], state: Line) -> tuple[TrainedEngine, TrainedEngine | None, ExperienceMaker]:
        """`state` goes into checkpoints. Under LoRA, a frozen model is a trained one with its adapter set aside."""
        args, training = self.args, training_of(self.args, "actor")
        sharded = 3 in (args.actor_zero_stage, args.critic_zero_stage)
        actor = backends.trained_engine(self._policy(backends.weights_dtype(args, training)), training, args)
        reference = partial(actor.infer, original=True)
        if not training.lora_dim:
            frozen = backends.frozen_engine("reference", self._policy(DTYPES[args.dtype]), args, sharded)
            reference = partial(frozen.infer)
        critic = self._load_critic(self.critic) if self.critic else None
        if not self.reward:
            return actor, critic, ExperienceMaker(actor, reference, Scorer(None, self.functions, args), critic, args)
        shared = critic and self.one_body_for_both and self.reward.scorer(partial(critic.infer, original=True))
        scorer = Scorer(shared or self.reward.load(args, sharded), self.functions, args)
        scorer.calibration = state["calibration"] = state.get("calibration") or _calibrate(scorer, actor, data, args)
        if critic and self.critic_is_reward_model:
            critic.model.network.config.calibration = scorer.calibration
        return actor, critic, ExperienceMaker(actor, reference, scorer, critic, args)

    def _policy(self, dtype: torch.dtype) -> Policy:
        policy = Policy(weights.load_language_model(self.actor, self.chat, dtype), self.chat)
        policy.temperature = self.args.temperature
        return policy

    def _load_critic(self, source: Source) -> TrainedEngine:
        training = training_of(self.args, "critic")
        network = weights.load_with_score_head(source, self.critic_chat, backends.weights_dtype(self.args, training))
        return backends.trained_engine(Critic(network, self.critic_chat, self.one_body_for_both), training, self.args)


def _fill_in_default_models(args: Namespace) -> None:
    if not args.actor_model_name_or_path:
        args.actor_model_name_or_path = demo.default_model(1, "--actor_model_name_or_path", args)
    if not args.reward_model_name_or_path and not args.reward_fn:
        args.reward_model_name_or_path = demo.default_model(2, "--reward_model_name_or_path or --reward_fn", args)


def _calibrate(scorer: Scorer, actor: TrainedEngine, data: Dataset[Prompt], args: Namespace) -> list[float]:
    prompts = next(data.batches(-(-args.calibration_answers // ranks.size), args.seed))
    ranks.seed(args.seed, "calibration")
    answers = sample(actor, [prompt.ids for prompt in prompts], args.max_answer_seq_len)
    return scorer.calibrate(prompts, answers)


def _warn_if_weak(reward_model: str) -> None:
    if verdict := folder.read_record(Path(reward_model)).get("state", {}).get("weak_reward_model"):
        warn(f"step 2 found that {reward_model} is weak: {verdict}")
