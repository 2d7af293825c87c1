"""Which parser reads a model's replies."""

from mlcspec.text.replies.base import ReplyParser
from mlcspec.text.replies.form import ReplyForm
from mlcspec.text.replies.harmony_parser import HarmonyParser
from mlcspec.text.replies.tag_parser import TagParser


def parser_type(form: ReplyForm) -> type[ReplyParser]:
    return HarmonyParser if form.is_harmony else TagParser
