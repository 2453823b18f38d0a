// scores MODEL TOKENS LOGITS DECODED f32|f16
// Prefills the int32 TOKENS but for the last DECODED, which it feeds one at a time. Every position's logits go to
// LOGITS, and the median seconds of a decoding step to stdout. They are the processor's, so other work does not count.
#include <algorithm>
#include <cstdio>
#include <ctime>
#include <string>
#include <vector>

#include "llama.h"

int main(int, char ** arguments) {
    std::vector<llama_token> tokens;
    FILE * input = fopen(arguments[2], "rb"), * output = fopen(arguments[3], "wb");
    for (llama_token token; fread(&token, sizeof token, 1, input);) tokens.push_back(token);
    const int total = tokens.size(), prefilled = total - std::stoi(arguments[4]), chunk = 128;

    llama_backend_init();
    llama_model * model = llama_model_load_from_file(arguments[1], llama_model_default_params());
    if (!model) return 1;
    llama_context_params settings = llama_context_default_params();
    settings.n_ctx = total;
    settings.n_threads = settings.n_threads_batch = 1;
    settings.swa_full = false;  // as in llama.cpp's own tools
    settings.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    settings.type_k = settings.type_v = std::string(arguments[5]) == "f32" ? GGML_TYPE_F32 : GGML_TYPE_F16;
    llama_context * context = llama_init_from_model(model, settings);
    if (!context) return 1;

    const int vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model));
    llama_batch batch = llama_batch_init(chunk, 0, 1);
    std::vector<double> steps;
    for (int start = 0; start < total; start += batch.n_tokens) {
        batch.n_tokens = start < prefilled ? std::min(chunk, prefilled - start) : 1;
        for (int row = 0; row < batch.n_tokens; row++) {
            batch.token[row] = tokens[start + row];
            batch.pos[row] = start + row;
            batch.n_seq_id[row] = batch.logits[row] = 1;
            batch.seq_id[row][0] = 0;
        }
        const auto began = std::clock();
        if (llama_decode(context, batch)) return 1;
        const float * logits = llama_get_logits(context);
        if (start >= prefilled) steps.push_back(double(std::clock() - began) / CLOCKS_PER_SEC);
        fwrite(logits, sizeof(float), size_t(batch.n_tokens) * vocabulary, output);
    }
    std::sort(steps.begin(), steps.end());
    printf("%g\n", steps.empty() ? 0 : steps[steps.size() / 2]);
    return fclose(output);
}
