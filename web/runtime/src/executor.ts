/** Runs a model for one sequence, whose state it keeps. It neither tokenizes nor samples. */
export interface Executor {
  /** The most tokens that one call of `feed` takes. */
  readonly chunkTokens: number;

  /**
   * Forgets all but the first `length` tokens, and returns how many it has kept. A model whose
   * state cannot go back so far, such as a recurrent one, keeps none.
   */
  rewind(length: number): number;

  /** Appends tokens. With `wantsLogits`, it resolves to the logits that follow the last one. */
  feed(tokens: Int32Array, wantsLogits: boolean): Promise<Float32Array | undefined>;

  /** Resolves to an embedding model's vector for a text, whose first `skipped` are not pooled. */
  embed(tokens: Int32Array, skipped: number): Promise<Float32Array>;
}
