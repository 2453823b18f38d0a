"""Open a model's tokenizer, and the texts that --data names."""

from surgery.checkpoint.source import Source
from surgery.checkpoint.tokenizer import load_tokenizer
from surgery.data.corpus import Corpus
from surgery.data.encoding import Encoder
from surgery.settings.convert import ConvertSettings
from surgery.settings.uptrain import UptrainSettings


def encoder_of(source: Source) -> Encoder:
    return Encoder(load_tokenizer(source), source.vocabulary_size)


def open_corpora(source: Source, settings: ConvertSettings | UptrainSettings) -> tuple[Encoder, list[Corpus]]:
    encoder = encoder_of(source)
    return encoder, Corpus.all_of(settings, encoder, source.architecture.family.encoder_decoder)
