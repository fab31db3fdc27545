features:
  - name: qid
    trainable: false
    log_at_inference: true

  - name: query_text
    dtype: string
    log_at_inference: true
    hash_buckets: 256
    preprocessing_info:
      - fn: preprocess_text
        args: {to_lower: true, remove_punctuation: true}
      - fn: strip_endings # From functions.py.
        args: {endings: [est, er]}
      - fn: split_and_pad_string
        args: {split_char: " ", max_length: 8}
    serving_info: {name: q, required: true}

  - name: product
    dtype: string
    trainable: false
    log_at_inference: true

  # Indices 2 and 3, the rating and the freshness, are not named and so pass through.
  - name: f_1
    node_name: log_price
    preprocessing_info:
      - fn: natural_log
      - fn: scale
        args: {factor: 0.5, offset: -1.75}
    serving_info: {name: price}
