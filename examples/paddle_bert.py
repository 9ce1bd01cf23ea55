"""BERT from Paddle's stock layers, under names of its own: the port that docs/porting.md makes."""

import paddle
from paddle import nn


class Bert(nn.Layer):
    def __init__(self, epsilon=1e-12):
        super().__init__()
        self.words, self.positions, self.types = nn.Embedding(30522, 768), nn.Embedding(512, 768), nn.Embedding(2, 768)
        self.embedding_norm = nn.LayerNorm(768, epsilon)
        layer = nn.TransformerEncoderLayer(768, 12, 3072, activation="gelu", layer_norm_eps=epsilon)
        self.encoder = nn.TransformerEncoder(layer, 12)

    def forward(self, tokens):
        x = (
            self.words(tokens)
            + self.positions(paddle.arange(tokens.shape[1])[None])
            + self.types(paddle.zeros_like(tokens))
        )
        return self.encoder(self.embedding_norm(x))


def original():
    from transformers import BertModel

    return BertModel.from_pretrained("google-bert/bert-base-uncased")
