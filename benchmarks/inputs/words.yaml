- name: title
  dtype: string
  preprocessing_info:
    - fn: preprocess_text
      args: {to_lower: true, remove_punctuation: true}
    - fn: split_and_pad_string
      args: {split_char: " ", max_length: 8}
