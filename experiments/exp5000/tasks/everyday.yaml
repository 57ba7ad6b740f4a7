# A task for lm-evaluation-harness. Its questions are model-written and model-labelled.
task: everyday
dataset_path: json
dataset_kwargs:
  data_files:
    test: everyday.jsonl
test_split: test
output_type: multiple_choice
doc_to_text: "{{question}}"
doc_to_choice: choices
doc_to_target: answer
metric_list:
  - metric: acc
