"""Maps the `architectures` entry of a checkpoint's config.json to the classes that convert it."""

from gguf_io.conversion import (
    bert,
    deepseek,
    gemma,
    gemma4,
    gemma_projectors,
    gpt_oss,
    llama,
    nemotron_h,
    phi3,
    qwen,
    qwen35,
    smollm3,
    smolvlm,
)
from gguf_io.conversion.converter import ModelConverter
from gguf_io.conversion.projector import ProjectorConverter

CONVERTERS: dict[str, type[ModelConverter]] = {
    "LlamaForCausalLM": llama.Llama,
    "MistralForCausalLM": llama.Mistral,
    "MixtralForCausalLM": llama.Mixtral,
    "Qwen2ForCausalLM": qwen.Qwen2,
    "Qwen3ForCausalLM": qwen.Qwen3,
    "Qwen3MoeForCausalLM": qwen.Qwen3Moe,
    "Gemma2ForCausalLM": gemma.Gemma2,
    "GptOssForCausalLM": gpt_oss.GptOss,
    "Ministral3ForCausalLM": llama.Mistral3,
    "Phi3ForCausalLM": phi3.Phi3,
    "Qwen3NextForCausalLM": qwen35.Qwen3Next,
    "Glm4MoeForCausalLM": deepseek.Glm4Moe,
    "Glm4MoeLiteForCausalLM": deepseek.Glm4MoeLite,
    "DeepseekV2ForCausalLM": deepseek.DeepSeek2,
    "DeepseekV3ForCausalLM": deepseek.DeepSeek3,
    "NemotronHForCausalLM": nemotron_h.NemotronH,
    "SmolLM3ForCausalLM": smollm3.SmolLM3,
    "Gemma4AssistantForCausalLM": gemma4.Gemma4Assistant,
    "Gemma4UnifiedAssistantForCausalLM": gemma4.Gemma4Assistant,
    "Qwen3_5ForCausalLM": qwen35.Qwen35,
    "Qwen3_5MoeForCausalLM": qwen35.Qwen35Moe,
    "Gemma3ForCausalLM": gemma.Gemma3,
    "Gemma4ForCausalLM": gemma4.Gemma4,
    "Gemma4UnifiedForCausalLM": gemma4.Gemma4,
    # These are the language models of multimodal checkpoints.
    "Idefics3ForConditionalGeneration": smolvlm.SmolVLM,
    "SmolVLMForConditionalGeneration": smolvlm.SmolVLM,
    "Qwen3_5ForConditionalGeneration": qwen35.Qwen35,
    "Qwen3_5MoeForConditionalGeneration": qwen35.Qwen35Moe,
    "Gemma3ForConditionalGeneration": gemma.Gemma3,
    "Gemma4ForConditionalGeneration": gemma4.Gemma4,
    "Gemma4UnifiedForConditionalGeneration": gemma4.Gemma4,
    "Mistral3ForConditionalGeneration": llama.Mistral3,
    # These are embedding models and rerankers.
    "Qwen2Model": qwen.Qwen2,
    "Qwen3Model": qwen.Qwen3,
    "BertModel": bert.Bert,
    "BertForMaskedLM": bert.Bert,
    "BertForSequenceClassification": bert.BertClassifier,
}

PROJECTOR_CONVERTERS: dict[str, type[ProjectorConverter]] = {
    "Gemma3ForConditionalGeneration": gemma_projectors.Gemma3Projector,
    "Gemma4ForConditionalGeneration": gemma_projectors.Gemma4Projector,
    "Gemma4UnifiedForConditionalGeneration": gemma_projectors.Gemma4UnifiedProjector,
    "Idefics3ForConditionalGeneration": smolvlm.SmolVLMProjector,
    "SmolVLMForConditionalGeneration": smolvlm.SmolVLMProjector,
}
