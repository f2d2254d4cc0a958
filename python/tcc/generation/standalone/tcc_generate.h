/* Generates tokens from token ids, for one text at a time, with one beam. It is built with the prefix of tcc.h. */
#include "tcc.h"

#ifndef TCC_GENERATE_H
#define TCC_GENERATE_H

enum { TCC_ERROR_PROMPT = 100, TCC_ERROR_OPTIONS = 101, TCC_ERROR_SOURCE = 102, TCC_ERROR_SCORES = 103 };

typedef struct tcc_tokens {
    const int64_t *ids;
    int64_t count;
} tcc_tokens;

/* The options mean what they do in transformers' `generate`. */
typedef struct tcc_request {
    tcc_tokens prompt; /* for an encoder-decoder, what the decoder starts with */
    /* The encoder's input, without the batch: int64 ids or float features. The length is that of its dynamic axis. */
    const void *source;
    int64_t source_length;

    /* The lengths count the prompt too. A max_new_tokens of 0 leaves the end to max_length. */
    int64_t max_new_tokens, max_length, min_new_tokens, min_length;
    tcc_tokens eos_token_id, forced_bos_token_id, forced_eos_token_id, suppress_tokens, begin_suppress_tokens;
    float repetition_penalty;
    int64_t no_repeat_ngram_size;

    int do_sample;
    uint64_t seed; /* as in Python */
    int64_t top_k; /* 0 for all */
    double temperature, top_p, min_p;
} tcc_request;

/* Hears each new token, a stop token too. Any result but 0 ends the text there. */
typedef int tcc_listener(int64_t token, void *user);

#endif

#ifdef __cplusplus
extern "C" {
#endif

/* The options of the model's generation config, with no prompt but an encoder-decoder's. */
TCC_EXPORT tcc_request TCC_NAME(default_request)(void);

/* The caches last for this call alone. `generate_error_text` explains any status that it returns. */
TCC_EXPORT int TCC_NAME(generate)(tcc_context *context, const tcc_request *request, tcc_listener *listener, void *user);
TCC_EXPORT const char *TCC_NAME(generate_error_text)(int error);

#ifdef __cplusplus
}
#endif
