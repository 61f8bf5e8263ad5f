"""Metadata on the data that a model was trained on."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ModelMetadata:
    """The field names are stored keys, in checkpoints and in an export's config.json."""

    synthetic: bool = False  # trained on the synthetic stories of data/data_sample.py
    has_endings: bool = True  # add_bos_token: every training document followed an EOS token
    chats: bool = False  # trained on chats
    published: bool = False  # pretrained: it is, or was initialized from, a Hugging Face model

    @property
    def ignores_eos(self) -> bool:
        """True for a model of a single document, where EOS only marks the validation cuts."""
        return not (self.has_endings or self.chats or self.published)
