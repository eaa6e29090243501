"""The entries of `trainer.rewards`."""

import re
from typing import Annotated, Any, ClassVar, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Tag, field_validator, model_validator

from diffusion_rl.config.base import (
    PLUGIN,
    REQUIRED,
    Count,
    Examples,
    Location,
    Name,
    Natural,
    Positive,
    Prompt,
    Reference,
    Section,
    Width,
    by_type,
    key,
)

PLACEHOLDER = re.compile(r"\{(\w[\w -]*)\}")
"""`{prompt}` or a field's `{name}` in a judge's question. Other braces, such as those of JSON, are text."""


def _plain_http(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError("must start with http:// or https://")
    if parts.username or parts.password or parts.query or parts.fragment:
        raise ValueError("must hold no password or query, because the config is saved with the run")
    return url


HttpAddress = Annotated[Name, AfterValidator(_plain_http)]


class WeightedReward(Section):
    """What all rewards share."""

    may_have_gradient: ClassVar[bool] = False

    type: str
    weight: float = key(1.0, "Its weight in the sum of rewards.")
    name: Name | None = key(None, "Its name in the logs. Default: its type.")

    @property
    def label(self) -> str:
        return self.name or self.type.rpartition(":")[2]

    @property
    def prompts(self) -> Literal["required", "optional", "ignored"]:
        """Whether it reads each image's prompt."""
        return "ignored"

    @property
    def is_offloaded(self) -> bool:
        return False


class JpegConfig(WeightedReward):
    """File size."""

    type: Literal["jpeg_compressibility", "jpeg_incompressibility"] = key(
        REQUIRED, "Size as a JPEG in kB; negated for compressibility."
    )
    quality: int = key(95, "JPEG quality.", ge=1, le=100)


class NetworkReward(WeightedReward):
    """A reward that runs a network."""

    offload: bool = key(False, "Keep its networks off the GPU between rollouts.", resumable=True)

    @property
    def is_offloaded(self) -> bool:
        return self.offload


class ClipReward(NetworkReward):
    """A reward on the embeddings of CLIP or of a model like it."""

    may_have_gradient = True

    model: Location = key(
        "ViT-L-14-quickgelu",
        "Hub id or folder of a transformers CLIP or SigLIP; or an open_clip architecture, `hf-hub:ID` or "
        "`local-dir:PATH`.",
    )
    pretrained: Location = key("openai", "open_clip tag or weights file of an architecture.")


class AestheticConfig(ClipReward):
    """LAION's aesthetic predictor."""

    type: Literal["aesthetic"] = key(REQUIRED, "LAION's aesthetic score, about 1 to 10.")
    head: Location | None = key(
        None, "Local file of the predictor's head. Default: downloaded once and checked.", resumable=True
    )


class ClipScoreConfig(ClipReward):
    """Agreement of image and text."""

    type: Literal["clip_score"] = key(REQUIRED, "Cosine similarity of the image's and the prompt's embeddings.")
    text: Prompt | None = key(None, "A sentence that stands in for every image's prompt.", min_length=1)
    negative_text: Prompt | None = key(None, "A sentence to move away from: its similarity is subtracted.")

    @property
    def prompts(self) -> Literal["required", "ignored"]:
        return "required" if self.text is None else "ignored"


class PreferenceReward(NetworkReward):
    """A CLIP that was tuned on people's choices between images."""

    may_have_gradient = True

    @property
    def prompts(self) -> Literal["required"]:
        return "required"


class PickScoreConfig(PreferenceReward):
    """PickScore, a model of human preference."""

    type: Literal["pickscore"] = key(REQUIRED, "The cosine of image and prompt, times the model's own scale.")
    model: Location = key("yuvalkirstain/PickScore_v1", "Hub id or folder of a transformers CLIP.")
    processor: Location = key(
        "laion/CLIP-ViT-H-14-laion2B-s32B-b79K", "Hub id or folder of its tokenizer and image processor."
    )


class HpsConfig(PreferenceReward):
    """Human Preference Score v2.1."""

    type: Literal["hpsv2"] = key(REQUIRED, "The cosine of image and prompt.")
    checkpoint: Location = key(
        "xswu/HPSv2/HPS_v2.1_compressed.pt", "A local file of weights, or `OWNER/REPOSITORY/FILE` on the hub."
    )
    architecture: Name = key("ViT-H-14", "The open_clip architecture that the weights are for.")

    @field_validator("architecture")
    @classmethod
    def _has_no_weights(cls, architecture: str) -> str:
        if ":" in architecture:
            raise ValueError("must be a name such as ViT-H-14, because the weights come from checkpoint")
        return architecture


class ClassifierConfig(NetworkReward):
    """A classifier's opinion."""

    may_have_gradient = True

    type: Literal["classifier"] = key(REQUIRED, "The total probability of the chosen labels, or its log.")
    model: Location = key(REQUIRED, "Hub id or folder of a timm or transformers image classifier.")
    labels: list[Name | Natural] = key(REQUIRED, "Class names or indices.", min_length=1)
    image_size: Width | None = key(None, "Side that a convolutional classifier sees. Default: its own.")
    score: Literal["log_probability", "probability"] = key(
        "probability", "The log tells apart pictures that are all unlikely, but prefers a blank one to a wrong one."
    )


class LocalCaptioner(Section):
    """A vision-language model in this process."""

    type: Literal["transformers"] = key("transformers", "A transformers image-text-to-text model.")
    model: Location = key("llava-hf/llava-1.5-7b-hf", "Hub id or folder.")
    max_tokens: Count = key(40, "Longest answer.")


class Server(Section):
    """What all servers share."""

    url: HttpAddress = key(REQUIRED, "The server's http(s) address.", resumable=True)
    timeout: Positive = key(120.0, "Seconds that one request may take.", resumable=True)
    retries: int = key(3, "Further tries of a failed request.", ge=0, le=100, resumable=True)


class OpenAICaptioner(Server):
    """An OpenAI-compatible endpoint, such as vLLM or llama.cpp."""

    type: Literal["openai"] = key(REQUIRED, "Chat completions under `url`, which usually ends in `/v1`.")
    model: Name = key(REQUIRED, "The model's name on the server.")
    max_tokens: Count = key(40, "Longest answer.")
    parallel_requests: Count = key(8, "Requests that may be open at once.", le=256, resumable=True)
    api_key_env: Name | None = key(
        None, "Environment variable that holds the key. Default: no key is sent.", resumable=True
    )
    extra: dict[str, Any] = key({}, "Further fields of each request, such as `reasoning_effort`.")


class LlavaServer(Server):
    """The LLaVA-server of the DDPO paper."""

    type: Literal["llava_server"] = key(REQUIRED, "The server captions and computes BERTScore itself.")


Captioner = Annotated[
    Annotated[LocalCaptioner, Tag("transformers")]
    | Annotated[OpenAICaptioner, Tag("openai")]
    | Annotated[LlavaServer, Tag("llava_server")],
    by_type("transformers"),
]


class CaptionConfig(NetworkReward):
    """Prompt alignment."""

    type: Literal["caption_bertscore"] = key(REQUIRED, "BERTScore recall of a caption of the image against its prompt.")
    captioner: Captioner = key(LocalCaptioner(), "What describes the image.")
    question: Prompt = key("Answer concisely: what is going on in this image?", "What the captioner is asked.")
    reference: Prompt = key("The image contains {prompt}", "What its answer is compared with.")
    scorer: Location = key("microsoft/deberta-xlarge-mnli", "Hub id or folder of the BERTScore model.")
    scorer_layer: Count | None = key(None, "Its layer. Default: the bert-score package's choice, for known models.")

    @property
    def prompts(self) -> Literal["required"]:
        return "required"

    @field_validator("reference")
    @classmethod
    def _has_prompt(cls, reference: str) -> str:
        if "{prompt}" not in reference:
            raise ValueError("must contain {prompt}")
        return reference

    @field_validator("scorer", "scorer_layer")
    @classmethod
    def _scored_here(cls, value: Any, info: Any) -> Any:
        if isinstance(info.data.get("captioner"), LlavaServer) and value != cls.model_fields[info.field_name].default:
            raise ValueError("does not apply: the LLaVA-server computes BERTScore itself")
        return value


Vlm = Annotated[
    Annotated[LocalCaptioner, Tag("transformers")] | Annotated[OpenAICaptioner, Tag("openai")],
    by_type("transformers"),
]


class VlmReward(NetworkReward):
    """A reward that asks a vision-language model about each image."""

    vlm: Vlm = key(REQUIRED, "The vision-language model that is asked.")

    @model_validator(mode="after")
    def _offloads_only_a_local_model(self) -> Self:
        if isinstance(self.vlm, OpenAICaptioner):
            self.refuse("offload", because="the server holds the model")
        return self


class JudgeConfig(VlmReward):
    """A vision-language model's verdict."""

    type: Literal["judge"] = key(REQUIRED, "The probability of yes against no, or a mark as a share of `scale`.")
    question: Name = key(
        "Does this image show {prompt}? Answer yes or no.",
        "What is asked. `{prompt}` stands for the prompt, and `{name}` for one of its fields.",
    )
    scale: Count | None = key(None, "The highest mark that the question asks for. Default: it asks for yes or no.")
    show_source: bool = key(False, "For editing: show the source picture first, and then the result.")

    @property
    def prompts(self) -> Literal["required", "ignored"]:
        return "required" if PLACEHOLDER.search(self.question) else "ignored"

    @model_validator(mode="after")
    def _fits_the_kind_of_answer(self) -> Self:
        if self.scale is None and self.vlm.changed("max_tokens"):
            raise ValueError("vlm.max_tokens has no effect, because a yes/no judge reads one token; with scale it has")
        if self.scale is not None and not self.changed("question"):
            raise ValueError("scale needs a question that asks for a mark")
        return self


class OcrConfig(VlmReward):
    """Text in the picture."""

    type: Literal["ocr"] = key(REQUIRED, "How well the image spells the prompt's first double-quoted text, 0 to 1.")
    question: Prompt = key(
        "What text is written in this image? Answer with the text only.", "What the reader is asked.", min_length=1
    )

    @property
    def prompts(self) -> Literal["required"]:
        return "required"

    @field_validator("question")
    @classmethod
    def _is_no_template(cls, question: str) -> str:
        if PLACEHOLDER.search(question):
            raise ValueError("takes no {prompt} or field, because the reader must not be told the answer")
        return question


class HttpConfig(Server, WeightedReward):
    """A reward on a server of your own."""

    type: Literal["http"] = key(REQUIRED, "Images, prompts and fields are posted to `url` as JSON; scores come back.")
    api_key_env: Name | None = key(
        None, "Environment variable that holds the key. Default: no key is sent.", resumable=True
    )

    @property
    def prompts(self) -> Literal["optional"]:
        return "optional"


class RatingsConfig(WeightedReward):
    """Your own taste, on the steering page. It needs the `critic` trainer."""

    type: Literal["ratings"] = key(REQUIRED, "1 for a picture that you click, and 0 for the others of its round.")
    source: Location | None = key(None, "An earlier run, whose ratings this one starts with.", resumable=True)
    ask: bool | None = key(
        None, "Serve the page and ask for more. Default: yes, unless there is a `source`.", resumable=True
    )
    host: Name = key("127.0.0.1", "The address that the page listens on. Docker needs `0.0.0.0`.", resumable=True)
    port: int = key(0, "The page's port. Default: any free one.", ge=0, le=65535, resumable=True)
    public_url: HttpAddress | None = key(None, "The address under which a proxy shows the page.", resumable=True)

    @property
    def prompts(self) -> Literal["optional"]:
        return "optional"

    @property
    def serves_a_page(self) -> bool:
        return self.source is None if self.ask is None else self.ask

    @model_validator(mode="after")
    def _port_has_a_page(self) -> Self:
        if not self.serves_a_page:
            self.refuse("host", "port", "public_url", because="no page is served")
        return self


class SimilarityConfig(NetworkReward):
    """Likeness to example pictures."""

    may_have_gradient = True

    type: Literal["similarity"] = key(REQUIRED, "The mean cosine with the liked pictures, less that with the disliked.")
    liked: Examples | None = key(None, "A folder of pictures to move towards.")
    to_source: bool = key(False, "For editing: compare each result with its own source, in place of `liked`.")
    disliked: Examples | None = key(None, "A folder of pictures to move away from.")
    model: Location = key("facebook/dinov2-small", "The timm, transformers or open_clip model that gives the features.")

    @model_validator(mode="after")
    def _has_one_aim(self) -> Self:
        if bool(self.liked) == self.to_source:
            raise ValueError("give either liked or to_source")
        return self


class CustomRewardConfig(NetworkReward):
    """A reward of your own."""

    may_have_gradient = True  # known only once it is imported

    type: Reference = key(REQUIRED, "`package.module:name` of a function or class marked with `@reward`.")
    options: dict[str, Any] = key({}, "Keyword arguments for the function, or for the class's constructor.")

    @property
    def prompts(self) -> Literal["optional"]:
        return "optional"


RewardConfig = Annotated[
    Annotated[JpegConfig, Tag("jpeg_compressibility")]
    | Annotated[JpegConfig, Tag("jpeg_incompressibility")]
    | Annotated[AestheticConfig, Tag("aesthetic")]
    | Annotated[ClipScoreConfig, Tag("clip_score")]
    | Annotated[PickScoreConfig, Tag("pickscore")]
    | Annotated[HpsConfig, Tag("hpsv2")]
    | Annotated[ClassifierConfig, Tag("classifier")]
    | Annotated[CaptionConfig, Tag("caption_bertscore")]
    | Annotated[JudgeConfig, Tag("judge")]
    | Annotated[OcrConfig, Tag("ocr")]
    | Annotated[HttpConfig, Tag("http")]
    | Annotated[RatingsConfig, Tag("ratings")]
    | Annotated[SimilarityConfig, Tag("similarity")]
    | Annotated[CustomRewardConfig, Tag(PLUGIN)],
    by_type(),
    BeforeValidator(lambda reward: {"type": reward} if isinstance(reward, str) else reward),
]
