# comment
a: &x {b: [1, 0x1f, yes, ~, "s\u00e9"], c: 1.5}
d:
  <<: *x
  e: |
    text
f: !!str 7
