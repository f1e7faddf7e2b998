"""Pools a user's recent events by how well each fits the candidate ad.

With the events' embeddings e_j and the sum q of the ad's:

    a = softmax(q·e_j),  pooled = L Σ a_j e_j

Where nothing fits better than the rest, that is the plain sum. Padding is a zero vector, so it
adds nothing, and takes the attention when no event fits.
"""

import numpy as np

from online_models.layout import Array


class Attention:
    def __init__(self, table: Array, event_rows: Array, ad_rows: Array) -> None:
        self._events = table.take(event_rows, axis=0)
        self._ad = table.take(ad_rows, axis=0).sum(axis=1)
        fits = np.einsum("nld,nd->nl", self._events, self._ad)
        odds = np.exp(fits - fits.max(axis=1, keepdims=True))
        self._weights = odds / odds.mean(axis=1, keepdims=True)
        self.pooled: Array = np.einsum("nl,nld->nd", self._weights, self._events)

    def slopes(self, in_pooled: Array) -> tuple[Array, Array]:
        """From the loss's slope in `pooled`, those in each event [n, L, D] and in the ad [n, D]."""
        in_weights = np.einsum("nld,nd->nl", self._events, in_pooled)
        usual = (self._weights * in_weights).mean(axis=1, keepdims=True)
        in_fits = self._weights * (in_weights - usual)
        in_events = self._weights[:, :, None] * in_pooled[:, None]
        in_events += in_fits[:, :, None] * self._ad[:, None]
        return in_events, np.einsum("nl,nld->nd", in_fits, self._events)
