"""Operations on tensors of any backend, each written once over the protocol."""
