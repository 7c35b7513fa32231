"""transformers' generate, with every option explicit. Runs in the peers' environment."""

import torch


def generate(model, prompt, beam_size=4, max_new_tokens=32, n_best=None, banned=None, **options):
    """[ids, score] of each result."""
    settings = {"min_new_tokens": 0, "length_penalty": 1.0, "early_stopping": False} | options
    settings = {"min_length": 0, "no_repeat_ngram_size": 0, "repetition_penalty": 1.0} | settings
    ids = torch.tensor([prompt])
    out = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        do_sample=False,
        num_beams=beam_size,
        num_return_sequences=n_best or beam_size,
        max_new_tokens=max_new_tokens,
        bad_words_ids=banned,
        return_dict_in_generate=True,
        output_scores=True,
        **settings,
    )
    new = out.sequences[:, 1 if model.config.is_encoder_decoder else len(prompt) :]
    if beam_size == 1:
        scores = [step.double() for step in out.scores]  # its float32 sum over the vocabulary is off by up to 2e-4
        each = model.compute_transition_scores(out.sequences, scores, normalize_logits=True)
        return [[new[0].tolist(), round(float(each.sum()) / new.shape[1] ** settings["length_penalty"], 6)]]
    lengths = (out.beam_indices >= 0).sum(1)
    return [
        [row[:n].tolist(), round(float(s), 6)] for row, n, s in zip(new, lengths, out.sequences_scores, strict=True)
    ]
