// The best tokens under keyed Gumbel noise. The best one is a sample of softmax(logits / temperature).
#pragma once

#include "kernels.h"
#include "functions.h"

namespace foredraft {
namespace {

// Wellons' "lowbias32" integer hash.
INLINE Words scramble(Words x) {
    x = (x ^ x >> 16) * 0x7feb352du;
    x = (x ^ x >> 15) * 0x846ca68bu;
    return x ^ x >> 16;
}

// -log(-log(1 - u)). Floats are densest near u = 0, where the noise is largest, so rare tokens keep their chance.
INLINE Floats gumbel(uint64_t key, Words tokens) {
    Words hash = scramble(scramble(tokens ^ uint32_t(key)) + uint32_t(key >> 32));
    Floats u = lesser((to_floats(Ints(hash >> 1)) + 0.5f) * 0x1p-31f, splat(1 - 0x1p-24f));
    Floats series = u * polynomial(u, 1.0f, 1.0f / 2, 1.0f / 3, 1.0f / 4, 1.0f / 5);
    return -log(u < 0.03125f ? series : -log(1.0f - u));
}

// Writes the scores to the scratch, padded with -inf to whole blocks, and returns the best. After top-k most blocks are
// ruled out whole, and those need no noise.
float perturb(const RankJob& job) {
    Words lanes;
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
    Floats best = splat(-kInfinity);
    for (int block = 0; block < job.vocabulary; block += kBlock) {
        Floats largest = splat(-kInfinity);
        UNROLLED for (int at = block; at < block + kBlock; at += kLanes) {
            Floats logits = load_within(job.logits, at, job.vocabulary, -kInfinity);
            store(job.scratch + at, logits);
            largest = greater(largest, logits);
        }
        if (!(job.temperature > 0)) best = greater(best, largest);
        else if (max_lane(largest) > -kInfinity)
            for (int at = block; at < block + kBlock; at += kLanes) {
                Floats scores = fma(gumbel(job.key, lanes + at), splat(job.temperature), load(job.scratch + at));
                store(job.scratch + at, scores);
                best = greater(best, scores);
            }
    }
    return max_lane(best);
}

int rank(const RankJob& job) {
    const float* scores = job.scratch;
    float best = perturb(job), bar = -kInfinity;  // a token must beat `bar` to be listed
    int found = 0;
    Floats total{};
    for (int block = 0; block < job.vocabulary; block += kBlock) {
        Floats largest = splat(-kInfinity);
        UNROLLED for (int at = 0; at < kBlock; at += kLanes) largest = greater(largest, load(scores + block + at));
        float block_best = max_lane(largest);
        if ((block_best - best) * job.inverse_temperature > -20)  // smaller probs vanish in the total
            for (int at = 0; at < kBlock; at += kLanes) total += exp((load(scores + block + at) - best) * job.inverse_temperature);
        for (int token = block; block_best > bar && token < block + kBlock; ++token) {
            if (!(scores[token] > bar)) continue;
            int place = found < job.count ? found++ : found - 1;
            for (; place > 0 && scores[token] > scores[job.tokens[place - 1]]; --place)
                job.tokens[place] = job.tokens[place - 1];
            job.tokens[place] = token;
            if (found == job.count) bar = scores[job.tokens[found - 1]];
        }
    }
    for (int i = 0; i < found; ++i)
        job.probs[i] = exp(splat((scores[job.tokens[i]] - best) * job.inverse_temperature))[0] / sum_lanes(total);
    return found;
}

}  // namespace
}  // namespace foredraft
