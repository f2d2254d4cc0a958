/* Chooses a token from a step's logits: penalties and bans, then the likeliest or a draw. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "tcc_generate.h"

typedef struct candidate {
    int32_t id;
    float score, weight;
} candidate;

static void set_scores(float *scores, int64_t vocabulary, tcc_tokens tokens, float score) {
    for (int64_t n = 0; n < tokens.count; n++)
        if (0 <= tokens.ids[n] && tokens.ids[n] < vocabulary) scores[tokens.ids[n]] = score;
}

static void force(float *scores, int64_t vocabulary, tcc_tokens tokens) {
    for (int64_t id = 0; tokens.count && id < vocabulary; id++) scores[id] = -INFINITY;
    set_scores(scores, vocabulary, tokens, 0);
}

/* `room` has a place for each token of the vocabulary, here and below. */
static void apply_rules(float *scores, int64_t vocabulary, const tcc_request *request, tcc_tokens text, int is_last,
                        candidate *room) {
    const int64_t *ids = text.ids, size = request->no_repeat_ngram_size, prompt = request->prompt.count;
    const float penalty = request->repetition_penalty;
    if (penalty != 1) { /* once for each token, however often it has come */
        for (int64_t n = 0; n < text.count; n++) room[ids[n]].score = scores[ids[n]];
        for (int64_t n = 0; n < text.count; n++) {
            float score = room[ids[n]].score;
            scores[ids[n]] = score < 0 ? score * penalty : score / penalty;
        }
    }
    for (int64_t n = 0; size && n + size <= text.count; n++)
        if (!memcmp(ids + n, ids + text.count + 1 - size, (size_t)(size - 1) * sizeof *ids))
            scores[ids[n + size - 1]] = -INFINITY;
    if (request->min_new_tokens ? text.count - prompt < request->min_new_tokens : text.count < request->min_length)
        set_scores(scores, vocabulary, request->eos_token_id, -INFINITY);
    if (text.count == 1) force(scores, vocabulary, request->forced_bos_token_id);
    if (is_last) force(scores, vocabulary, request->forced_eos_token_id);
    set_scores(scores, vocabulary, request->suppress_tokens, -INFINITY);
    if (text.count == prompt + (prompt == 1 && request->forced_bos_token_id.count))
        set_scores(scores, vocabulary, request->begin_suppress_tokens, -INFINITY);
}

/* -1 if every token is ruled out, or a score is NaN or infinite. */
static int64_t likeliest(const float *scores, int64_t vocabulary) {
    int64_t best = 0;
    for (int64_t id = 0; id < vocabulary; id++) {
        if (isnan(scores[id])) return -1;
        if (scores[id] > scores[best]) best = id;
    }
    return isfinite(scores[best]) ? best : -1;
}

/* SplitMix64, as a number between 0 and 1. */
static double uniform(uint64_t *state) {
    uint64_t bits = *state += 0x9E3779B97F4A7C15u;
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9u;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EBu;
    return ((double)((bits ^ bits >> 31) >> 12) + 0.5) / 4503599627370496.0;
}

static int by_id(const void *a, const void *b) { return ((const candidate *)a)->id - ((const candidate *)b)->id; }

static int best_first(const void *a, const void *b) {
    float x = ((const candidate *)a)->score, y = ((const candidate *)b)->score;
    return x != y ? (x < y) - (x > y) : by_id(b, a);
}

/* The `k` best tokens and any that tie with them. Whenever the list has doubled it is sorted and cut. */
static int64_t top_k(const float *scores, int64_t vocabulary, int64_t k, candidate *room) {
    int64_t count = 0, full = 2 * k;
    float bound = -INFINITY;
    for (int32_t id = 0; id < vocabulary; id++) {
        if (scores[id] >= bound && scores[id] > -INFINITY) room[count++] = (candidate){id, scores[id], 0};
        if (count > k && (count >= full || id + 1 == vocabulary)) {
            qsort(room, (size_t)count, sizeof *room, best_first);
            for (bound = room[k - 1].score; room[count - 1].score < bound;) count--;
            full = 2 * count;
        }
    }
    return count;
}

static int64_t no_lighter_than(double weight, candidate *room, int64_t count) {
    int64_t kept = 0;
    for (int64_t n = 0; n < count; n++)
        if (room[n].weight >= weight) room[kept++] = room[n];
    return kept;
}

static double total_weight(const candidate *room, int64_t count) {
    double total = 0;
    for (int64_t n = 0; n < count; n++) total += room[n].weight;
    return total;
}

static int64_t draw(const float *scores, int64_t vocabulary, int64_t best, const tcc_request *request, double chance,
                    candidate *room) {
    const int64_t k = request->top_k && request->top_k < vocabulary ? request->top_k : vocabulary;
    int64_t count = top_k(scores, vocabulary, k, room), n;
    for (n = 0; n < count; n++) room[n].weight = expf((room[n].score - scores[best]) / (float)request->temperature);
    if (request->top_p < 1) {
        double total = total_weight(room, count), wanted = request->top_p * total;
        /* Those that are lighter than this cannot make up the spare weight between them, so they need no sorting. */
        count = no_lighter_than(fmin((total - wanted) / (double)count, 1), room, count);
        qsort(room, (size_t)count, sizeof *room, best_first);
        for (n = 0; n < count && (!n || wanted > 0); n++) wanted -= room[n].weight;
        count = n;
    }
    count = no_lighter_than(request->min_p, room, count);
    if (k < vocabulary || request->top_p < 1) qsort(room, (size_t)count, sizeof *room, by_id);
    double rest = chance * total_weight(room, count);
    for (n = 0; n + 1 < count && (rest -= room[n].weight) > 0;) n++;
    return room[n].id;
}
