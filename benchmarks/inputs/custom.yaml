- name: title
  dtype: string
  preprocessing_info:
    - fn: drop_vowels
    - fn: split_and_pad_string
      args: {split_char: " ", max_length: 8}
