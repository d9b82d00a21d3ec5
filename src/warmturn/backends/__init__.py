"""The implementations of `Ops`, which turn a batch of tokens into logits."""
