package inferry

// Frame is one step of an answer. Of its pointers, only the one that Type names is set.
type Frame struct {
	Type      string // "start", "prompt", "delta", "embedding" or "done".
	Seq       uint64 // Counts from 0 with no gap.
	Start     *Start
	Prompt    *Prompt
	Delta     *Delta
	Embedding *Embedding
	Done      *Done

	failure *Error
	control string
	size    int
}

// Start comes first, once the job is valid and has a slot.
type Start struct {
	ID          string   `json:"id"`
	Model       string   `json:"model"`
	Fingerprint string   `json:"fingerprint"`
	Worker      string   `json:"worker"`
	Control     string   `json:"control"` // A secret: whoever knows it can read and cancel the job.
	Warnings    []string `json:"warnings,omitempty"`
}

// Prompt is a choice's prompt, or with More a piece of it.
type Prompt struct {
	Index    uint32    `json:"index"`
	Text     string    `json:"text,omitempty"`
	TokenIDs []uint32  `json:"token_ids,omitempty"`
	Logprobs []Logprob `json:"logprobs,omitempty"`
	More     bool      `json:"more"`
}

// Delta holds a choice's next tokens, and what they release.
type Delta struct {
	Index        uint32      `json:"index"`
	Text         string      `json:"text"`
	Reasoning    string      `json:"reasoning,omitempty"`
	ToolCalls    []ToolCall  `json:"tool_calls,omitempty"`
	TokenIDs     []uint32    `json:"token_ids,omitempty"`
	Logprobs     []Logprob   `json:"logprobs,omitempty"`
	FinishReason string      `json:"finish_reason,omitempty"`
	MatchedStop  any         `json:"matched_stop,omitempty"` // A string, or a token's id as a float64.
	HiddenStates [][]float32 `json:"hidden_states,omitempty"`
}

// ToolCall is a call, or in a Delta a piece of one. Only the first piece has ID and Name.
type ToolCall struct {
	Index    uint32 `json:"index"`
	ID       string `json:"id,omitempty"`
	Function struct {
		Name      string `json:"name,omitempty"`
		Arguments string `json:"arguments"`
	} `json:"function"`
}

// Logprob is a token with its log probability, which is nil for a prompt's first token.
type Logprob struct {
	ID          uint32     `json:"id"`
	Token       string     `json:"token"`
	Bytes       TokenBytes `json:"bytes"`
	Logprob     *float32   `json:"logprob"`
	TopLogprobs []Logprob  `json:"top_logprobs,omitempty"`
}

// TokenBytes are a token's own bytes, even if they are half a character.
type TokenBytes []byte

// Embedding is one input's vector.
type Embedding struct {
	Index     uint32 `json:"index"`
	Embedding Vector `json:"embedding"`
}

// Vector holds numbers, whatever the job's encoding_format.
type Vector []float32

// Done comes last.
type Done struct {
	Usage Usage `json:"usage"`
}

// Usage holds a job's token counts.
type Usage struct {
	PromptTokens     uint64 `json:"prompt_tokens"`
	CompletionTokens uint64 `json:"completion_tokens"`
	CachedTokens     uint64 `json:"cached_tokens"`
	ReasoningTokens  uint64 `json:"reasoning_tokens"`
}
