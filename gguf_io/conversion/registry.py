from gguf_io.conversion import bert, deepseek, gemma, gemma4, gpt_oss, llama, nemotron_h, phi3, qwen, qwen35
from gguf_io.conversion.converter import ModelConverter

_TEXT_ONLY: dict[str, type[ModelConverter]] = {
    "Llama": llama.Llama,
    "Mistral": llama.Mistral,
    "Mixtral": llama.Mixtral,
    "Qwen2": qwen.Qwen2,
    "Qwen3": qwen.Qwen3,
    "Qwen3Moe": qwen.Qwen3Moe,
    "Gemma2": gemma.Gemma2,
    "GptOss": gpt_oss.GptOss,
    "Ministral3": llama.Mistral3,
    "Phi3": phi3.Phi3,
    "Qwen3Next": qwen35.Qwen3Next,
    "Glm4Moe": deepseek.Glm4Moe,
    "Glm4MoeLite": deepseek.Glm4MoeLite,
    "DeepseekV2": deepseek.DeepSeek2,
    "DeepseekV3": deepseek.DeepSeek3,
    "NemotronH": nemotron_h.NemotronH,
    "Gemma4Assistant": gemma4.Gemma4Assistant,
    "Gemma4UnifiedAssistant": gemma4.Gemma4Assistant,
}
_MULTIMODAL: dict[str, type[ModelConverter]] = {
    "Qwen3_5": qwen35.Qwen35,
    "Qwen3_5Moe": qwen35.Qwen35Moe,
    "Gemma3": gemma.Gemma3,
    "Gemma4": gemma4.Gemma4,
    "Gemma4Unified": gemma4.Gemma4,
}
CONVERTERS = {f"{name}ForCausalLM": converter for name, converter in (_TEXT_ONLY | _MULTIMODAL).items()}
CONVERTERS |= {f"{name}ForConditionalGeneration": converter for name, converter in _MULTIMODAL.items()}
CONVERTERS |= {"Mistral3ForConditionalGeneration": llama.Mistral3, "Qwen2Model": qwen.Qwen2, "Qwen3Model": qwen.Qwen3}
CONVERTERS |= {
    "BertModel": bert.Bert,
    "BertForMaskedLM": bert.Bert,
    "BertForSequenceClassification": bert.BertClassifier,
}
