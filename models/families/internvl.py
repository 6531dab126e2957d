"""InternVL 2.5, 3 and 3.5: InternViT and a Qwen or Llama decoder, in both checkpoint layouts."""

from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor

from foveate.models.families.base import ModelConfig, TiledModel
from foveate.models.layers.clip import CLIP_SCALE
from foveate.models.layers.decoder import Decoder
from foveate.models.layers.decoder_config import DecoderConfig
from foveate.models.layers.intern_vit import (
    INTERN_VIT_300M,
    InternVit,
    InternVitConfig,
    InternVitNames,
    read_shuffle,
    uses_rms_norm,
)
from foveate.models.layers.mlp import ACTIVATIONS
from foveate.models.layers.tower import BlockNames, blocks_up_to
from foveate.models.loading.checkpoint import Checkpoint
from foveate.models.loading.config import Config
from foveate.models.loading.weights import Weights

_ORIGINAL_DEFAULT_TOWER = replace(
    INTERN_VIT_300M,
    width=3200,
    layers=48,
    heads=25,
    mlp_width=12800,
    tile_size=224,
    rms_norm=True,
    qkv_bias=False,
    qk_norm_eps=1e-6,
)
_HF_NAMES = InternVitNames(
    tower="vision_tower",
    patches="embeddings.patch_embeddings.projection",
    class_vector="embeddings.cls_token",
    positions="embeddings.position_embeddings",
    blocks="encoder.layer",
    block=BlockNames(
        attention_norm="layernorm_before",
        attention="attention",
        out="projection_layer",
        mlp_norm="layernorm_after",
        scales=("lambda_1", "lambda_2"),
    ),
    projector="multi_modal_projector",
    projector_layers=("layer_norm", "linear_1", "linear_2"),
)
_HF_QK_NORM_EPS = 1e-6  # transformers does not take it from the config
_HF_DEFAULT_TILE_SIZE = 384  # of the image processor


@dataclass(frozen=True, slots=True, kw_only=True)
class InternVlConfig(ModelConfig):
    """The publisher's layout, InternVLChatModel."""

    encoder: InternVitConfig
    ties_missing_head: bool = False  # whether the embeddings stand in for a head that is not stored

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> Self:
        config = checkpoint.config
        text = config.section("llm_config")
        if text.get("model_type", "") == "internlm2":
            raise text.unsupported(
                "model_type",
                "is 'internlm2', which cannot run here: use the model's -hf checkpoint, such as "
                "OpenGVLab/InternVL2_5-8B-MPO-hf, which stores that decoder as Llama",
            )
        config.choice("ps_version", "v1", {"v2": None})  # the default is the older pixel shuffle
        config.ignore("hidden_size")  # a copy of the decoder's, for training
        _ignore_training_keys(config.section("vision_config"), text)
        encoder = InternVitConfig.read_original(config, _ORIGINAL_DEFAULT_TOWER)
        return cls.of(encoder, DecoderConfig.read(text))

    @classmethod
    def of(
        cls, encoder: InternVitConfig, decoder: DecoderConfig, ties_missing_head: bool = False
    ) -> Self:
        return cls(
            model_class=InternVl,
            decoder=decoder,
            tower=encoder.tower,
            tower_blocks=encoder.blocks,
            pixel_scale=encoder.pixel_scale,
            shuffle=encoder.shuffle,
            encoder=encoder,
            ties_missing_head=ties_missing_head,
        )


class InternVlHfConfig(InternVlConfig):
    """transformers' layout, InternVLForConditionalGeneration."""

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> Self:
        config = checkpoint.config
        text = replace(config.section("text_config"), defaults={"model_type": "qwen2"})
        config.ignore("image_seq_length", "image_token_id")  # the layout and tokenizer give these
        _ignore_training_keys(config.section("vision_config"), text)
        encoder = _read_hf_encoder(config, checkpoint.image_processor_config())
        decoder = DecoderConfig.read(text)
        # Tying is the default, but the published checkpoints omit the key and store a head.
        tied = config.optional("tie_word_embeddings", bool)
        decoder = replace(decoder, tied_head=bool(tied) or decoder.tied_head)
        return cls.of(encoder, decoder, ties_missing_head=tied is None)


def _ignore_training_keys(vision: Config, text: Config) -> None:
    vision.expect(use_moe=False)
    vision.ignore(
        "*capacity_factor", "laux_allreduce", "moe_*", "noisy_gate_policy", "num_*experts"
    )
    vision.ignore("shared_expert_intermediate_size", "use_*residual", "use_rts")
    text.ignore("debug", "ep_size", "micro_forward", "skip_checkpoint", "use_deepep")


def _read_hf_encoder(config: Config, images: Config) -> InternVitConfig:
    config.expect(vision_feature_select_strategy="default")
    vision = config.section("vision_config")
    vision.ignore("hidden_dropout_prob", "layer_scale_init_value", "use_mask_token")
    sides = {key: _square_side(vision, key) for key in ("image_size", "patch_size")}
    stored = INTERN_VIT_300M.updated(replace(vision, values={**vision.values, **sides}))
    tower = replace(
        stored,
        tile_size=_square_side(images, "size") or _HF_DEFAULT_TILE_SIZE,
        rms_norm=uses_rms_norm(vision, stored),
        qkv_bias=vision.get("attention_bias", False),
        qk_norm_eps=_HF_QK_NORM_EPS if vision.get("use_qk_norm", False) else None,
    )
    has_final_norm = not vision.get("use_mean_pooling", True)
    return InternVitConfig(
        names=_HF_NAMES,
        tower=tower,
        blocks=blocks_up_to(config, "vision_feature_layer", -1, tower),
        shuffle=read_shuffle(config, tower),
        position_side=stored.side if vision.get("use_absolute_position_embeddings", True) else None,
        pixel_scale=CLIP_SCALE.updated(images),
        final_norm=has_final_norm and config.get("vision_feature_layer", -1) == -1,
        projector_activation=config.choice("projector_hidden_act", "gelu", ACTIVATIONS),
    )


def _square_side(config: Config, key: str) -> int | None:
    """Reads a size that is one number, a pair, or a height and a width."""
    match config.optional(key, object):
        case None:
            return None
        case int(side) if side > 0:
            return side
        case [int(side), width] | {"height": int(side), "width": width} if 0 < side == width:
            return side
        case other:
            raise config.unsupported(key, f"is {other!r}, but only a square can run here")


class InternVl(TiledModel):
    def __init__(self, weights: Weights, config: InternVlConfig) -> None:
        self.config = config
        # The published names come first. transformers 4.52 and 5 hold others in memory.
        names = config.encoder.names
        root = weights.find_prefix(f"{names.tower}.{names.class_vector}", "", "model")
        body = root.find_prefix("norm.weight", "language_model.model", "language_model")
        heads = ["language_model.lm_head", "lm_head"]
        if config.ties_missing_head:
            heads.append(f"{body.prefix}embed_tokens")
        self._encoder = InternVit(root, config.encoder, config.decoder.hidden)
        self.patch_embedding = self._encoder.patch_embedding
        root.skip("vision_tower.embeddings.mask_token", "vision_tower.layernorm")
        self.decoder = Decoder(body, weights.find_prefix("weight", *heads), config.decoder)

    def encode_tiles(self, embedded: Tensor) -> Tensor:
        return self._encoder(embedded)
