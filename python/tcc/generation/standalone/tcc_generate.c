/* The functions of tcc_generate.h. All that is particular to the model is in tcc_generator.h. */
#include "tcc_choose.h"

static inline int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t max(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t modulo(int64_t a, int64_t b) { return b ? (a % b + b) % b : 0; }
static inline int64_t quotient(int64_t a, int64_t b) { return b ? (a - modulo(a, b)) / b : 0; }

#include "tcc_generator.h"

enum { IDS, POSITIONS, MASK, FIRST_MEMORY, FIRST_CACHE = FIRST_MEMORY + MEMORIES, OTHER_BLOCKS = 6 };

typedef struct reader {
    tcc_context *context;
    int64_t capacity, length, source_sizes[MOST_SIZES];
    int64_t *text, *positions;
    float *logits;
    void *arguments[FIRST_CACHE + CACHES];
    void *blocks[OTHER_BLOCKS + ENCODER_BUFFERS + CACHES]; /* all that is to be freed */
    int block_count, lacks_memory;
} reader;

/* The system gives a large block its pages as they are first written, so a cache's memory grows with use. */
static void *zeros(reader *self, int64_t bytes) {
    char *block = (char *)(self->blocks[self->block_count++] = calloc((size_t)bytes + 64, 1));
    self->lacks_memory |= !block;
    return block ? block + -(uintptr_t)block % 64 : NULL;
}

static int64_t *series(reader *self, int64_t count, int64_t first, int64_t step) {
    int64_t *numbers = (int64_t *)zeros(self, count * 8);
    for (int64_t n = 0; numbers && n < count; n++) numbers[n] = first + n * step;
    return numbers;
}

#if MEMORIES
static int encode(reader *self, const tcc_request *request) {
    int64_t bytes[ENCODER_BUFFERS], length = request->source_length;
    int entry = request->source ? find_encoder(length, self->source_sizes, bytes) : -1;
    if (entry < 0) return TCC_ERROR_SOURCE;
    void *inputs[] = {(void *)request->source, series(self, ENCODER_TAKES_MASK * length, 1, 0)};
    void *outputs[ENCODER_BUFFERS];
    for (int n = 0; n < ENCODER_BUFFERS; n++) outputs[n] = zeros(self, bytes[n]);
    for (int n = 0; n < MEMORIES; n++) self->arguments[FIRST_MEMORY + n] = outputs[memory_buffers[n]];
    if (self->lacks_memory) return TCC_ERROR_MEMORY;
    return TCC_NAME(run_entry)(self->context, entry, self->source_sizes, inputs, outputs);
}
#endif

/* Reads the text up to `length`, in chunks, or token by token where no step takes a chunk. */
static int read_text(reader *self, int64_t length) {
    int error = TCC_OK;
    if (self->length == REREAD_AFTER) self->length = 0; /* the model's positions change their scale there */
    while (!error && self->length < length) {
        int64_t count = min(length - self->length, CHUNK), sizes[MOST_SIZES];
        int entry = find_step(self->source_sizes, count, self->length + count, self->capacity, sizes);
        if (entry < 0 && IS_DIVISIBLE)
            entry = find_step(self->source_sizes, count = 1, self->length + 1, self->capacity, sizes);
        if (entry < 0) return TCC_ERROR_PROMPT;
        void *outputs[] = {self->logits};
        self->arguments[IDS] = self->text + self->length;
        self->arguments[POSITIONS] = self->positions + self->length;
        error = TCC_NAME(run_entry)(self->context, entry, sizes, self->arguments, outputs);
        self->length += count;
    }
    return error;
}

static int contains(tcc_tokens tokens, int64_t id) {
    for (int64_t n = 0; n < tokens.count; n++)
        if (tokens.ids[n] == id) return 1;
    return 0;
}

static int extend(reader *self, const tcc_request *request, tcc_listener *listener, void *user) {
    candidate *room = (candidate *)zeros(self, VOCABULARY * (int64_t)sizeof *room);
    self->logits = (float *)zeros(self, VOCABULARY * (int64_t)sizeof(float));
    self->text = series(self, self->capacity, 0, 0);
    self->positions = series(self, self->capacity, 0, 1);
    self->arguments[MASK] = series(self, self->capacity, 1, 0);
    for (int n = 0; n < CACHES; n++)
        self->arguments[FIRST_CACHE + n] = zeros(self, caches[n].bytes * (caches[n].grows ? self->capacity : 1));
    if (self->lacks_memory) return TCC_ERROR_MEMORY;
    memcpy(self->text, request->prompt.ids, (size_t)request->prompt.count * sizeof *self->text);
    uint64_t random = request->seed;
    for (int64_t length = request->prompt.count; length < self->capacity; length++) {
        int error = read_text(self, length);
        if (error) return error;
        tcc_tokens text = {self->text, length};
        apply_rules(self->logits, VOCABULARY, request, text, length + 1 == self->capacity, room);
        int64_t token = likeliest(self->logits, VOCABULARY);
        if (token < 0) return TCC_ERROR_SCORES;
        if (request->do_sample) token = draw(self->logits, VOCABULARY, token, request, uniform(&random), room);
        self->text[length] = token;
        if (listener(token, user) || contains(request->eos_token_id, token)) break;
    }
    return TCC_OK;
}

static int check_request(const tcc_request *r) {
    if (r->prompt.count < 1 || r->prompt.count >= MAX_LENGTH) return TCC_ERROR_PROMPT;
    for (int64_t n = 0; n < r->prompt.count; n++)
        if (r->prompt.ids[n] < 0 || r->prompt.ids[n] >= VOCABULARY) return TCC_ERROR_PROMPT;
    if (r->max_new_tokens ? r->max_new_tokens < 0 || r->max_new_tokens > MAX_LENGTH - r->prompt.count
                          : r->max_length <= r->prompt.count || r->max_length > MAX_LENGTH)
        return TCC_ERROR_PROMPT;
    int can_sample = (float)r->temperature > 0 && r->top_k >= 0 && 0 <= r->top_p && r->top_p <= 1 && r->min_p <= 1;
    int is_valid = r->repetition_penalty > 0 && 0 <= r->no_repeat_ngram_size && r->no_repeat_ngram_size <= INT32_MAX;
    return is_valid && (can_sample || !r->do_sample) ? TCC_OK : TCC_ERROR_OPTIONS;
}

int TCC_NAME(generate)(tcc_context *context, const tcc_request *request, tcc_listener *listener, void *user) {
    int error = check_request(request);
    if (error) return error;
    reader self = {.context = context};
    self.capacity = request->max_new_tokens ? request->prompt.count + request->max_new_tokens : request->max_length;
#if MEMORIES
    error = encode(&self, request);
#endif
    if (!error) error = extend(&self, request, listener, user);
    while (self.block_count) free(self.blocks[--self.block_count]);
    return error;
}

tcc_request TCC_NAME(default_request)(void) { return default_request; }

const char *TCC_NAME(generate_error_text)(int error) {
    switch (error) {
    case TCC_ERROR_PROMPT:
        return "the prompt is empty, has an id outside the vocabulary, or does not fit the lengths.\n"
               "Keep it and its continuation within MAX_LENGTH, and its ids under VOCABULARY, of tcc_generator.h.";
    case TCC_ERROR_OPTIONS:
        return "an option is out of its range.\n"
               "Keep temperature and repetition_penalty above 0, top_p and min_p from 0 to 1, and counts from 0.";
    case TCC_ERROR_SOURCE:
        return "the encoder's input is missing, or has a length that it does not take.\nSet source and source_length.";
    case TCC_ERROR_SCORES:
        return "no token can be chosen: the options rule out every one, or the logits hold NaN or infinity.\n"
               "Ban fewer tokens, or convert the model with a higher precision.";
    default:
        return TCC_NAME(error_text)(error);
    }
}
