// Attention over a KV cache, computed in float32. Both paths take the keys a few at a time, under a running maximum and
// sum, so a query's scores are never all in memory.
#pragma once

#include "attention_decoding.h"
#include "attention_prefill.h"

// Appends the new tokens' keys and values to the cache, and attends over it.
int32_t attend(const mxq_context& context, const Attention& call) {
  const int64_t queries = call.tokens * (call.layer.heads / call.layer.key_heads);
  return queries <= KeySpan::kMostQueries ? attend_by_keys(context, call) : attend_by_queries(context, call);
}
