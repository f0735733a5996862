"""The tests that cannot hold with onnx 1.19 and ONNX Runtime 1.23.1, by the starts of their names."""

SKIPPED = {
    "it needs a newer opset": """test_every_operator_version_is_in test_gaps_in_the_runtime test_an_upgrade_says_when_it
        test_attention_is_fused_only_where""",
    "onnx's parser takes no quoted dims": """test_static_shapes_with_sums test_dims_that_share_a_name_are_pinned
        test_the_mask_and_the_positions_continue""",
    "onnx's inference crashes on its malformed layers": "test_attention_among_other_layers",
    "onnx's reference fails on the original": "test_rules_for_what_only_the_reference_runs[batch-first",
    "the runtime departs from the standard on the original": """test_random_attention_is_expanded test_rows_that_see_no_key
        test_overloads_are_renamed test_expansions_take_an_empty_batch[layer test_our_passes_raise_no_alarm[audio]""",
    "the runtime does not run the original": """test_every_calling_convention test_weights_are_found_by_their_roles[stacked
        test_each_rule_keeps_the_outputs_at_every_older_opset[reduce test_each_rule_keeps_the_outputs_at_every_older_opset[quantize
        test_a_waveform_that_crashes test_nesting_up_to_the_limit test_random_mixtures_of_free_and_fixed_length[0]
        test_random_mixtures_of_free_and_fixed_length[6]""",
    "the runtime does not end on one of the verifier's feeds for the original": "test_a_decoder_with_group_query",
    "the pass refuses, for want of a kernel": "test_our_passes_raise_no_alarm[encoder]",
    "the optimiser lacks the fault that it needs": "test_the_result_must_load_under_the_default",
}


def reason_to_skip(test_name):
    return next((reason for reason, starts in SKIPPED.items() if test_name.startswith(tuple(starts.split()))), None)
