"""The known tool formats."""

from tokenmill.text.tool_formats.base import ToolFormat
from tokenmill.text.tool_formats.hermes import Hermes
from tokenmill.text.tool_formats.llama3 import Llama3
from tokenmill.text.tool_formats.mistral import Mistral
from tokenmill.text.tool_formats.mistral_args import MistralArgs
from tokenmill.text.tool_formats.pythonic import Pythonic
from tokenmill.text.tool_formats.qwen_xml import QwenXml
from tokenmill.text.tool_formats.tagged_list import TaggedList

FORMATS: dict[str, ToolFormat] = {
    format.name: format
    for format in (
        Hermes(),
        QwenXml(),
        TaggedList(),
        Mistral(),
        MistralArgs(),
        Llama3(),
        Pythonic(),
    )
}
GENERIC = FORMATS[TaggedList.name]
"""What the generic prompt asks for."""
