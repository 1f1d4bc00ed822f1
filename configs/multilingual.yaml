# An encoder for over 50 languages. A fit on texts that are not all English uses it without being asked.
model:
  backbone: sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2
