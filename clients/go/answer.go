package inferry

import (
	"context"
	"sort"
)

// Answer is the sum of a job's frames. Its lists are in the order of their Index.
type Answer struct {
	ID          string      `json:"id"`
	Model       string      `json:"model"`
	Fingerprint string      `json:"fingerprint"`
	Warnings    []string    `json:"warnings,omitempty"`
	Usage       Usage       `json:"usage"`
	Choices     []Choice    `json:"choices,omitempty"`
	Embeddings  []Embedding `json:"embeddings,omitempty"`
}

// Choice is the sum of its deltas, with its prompt if the job asked for that.
type Choice struct {
	Delta
	Prompt *Prompt `json:"prompt,omitempty"`
}

// fold is the reader behind a whole answer.
type fold struct {
	Answer
	choices map[uint32]*Choice
}

func (c *call) answer(ctx context.Context) (*Answer, error) {
	f := &fold{choices: map[uint32]*Choice{}}
	if err := c.run(ctx, f); err != nil {
		return nil, err
	}
	for _, choice := range f.choices {
		f.Choices = append(f.Choices, *choice)
	}
	sort.Slice(f.Choices, func(a, b int) bool { return f.Choices[a].Index < f.Choices[b].Index })
	sort.Slice(f.Embeddings, func(a, b int) bool { return f.Embeddings[a].Index < f.Embeddings[b].Index })
	answer := f.Answer
	return &answer, nil
}

func (f *fold) give(frame *Frame) (room <-chan struct{}) {
	switch frame.Type {
	case "start":
		start := frame.Start
		f.ID, f.Model, f.Fingerprint, f.Warnings = start.ID, start.Model, start.Fingerprint, start.Warnings
	case "prompt":
		f.choice(frame.Prompt.Index).addPrompt(frame.Prompt)
	case "delta":
		f.choice(frame.Delta.Index).addDelta(frame.Delta)
	case "embedding":
		f.Embeddings = append(f.Embeddings, *frame.Embedding)
	case "done":
		f.Usage = frame.Done.Usage
	}
	return nil
}

func (f *fold) restart() bool {
	f.choices = map[uint32]*Choice{}
	return true
}

func (f *fold) choice(index uint32) *Choice {
	if f.choices[index] == nil {
		f.choices[index] = &Choice{Delta: Delta{Index: index}}
	}
	return f.choices[index]
}

func (c *Choice) addPrompt(piece *Prompt) {
	if c.Prompt == nil {
		c.Prompt = &Prompt{Index: piece.Index}
	}
	c.Prompt.Text += piece.Text
	c.Prompt.TokenIDs = append(c.Prompt.TokenIDs, piece.TokenIDs...)
	c.Prompt.Logprobs = append(c.Prompt.Logprobs, piece.Logprobs...)
}

func (c *Choice) addDelta(delta *Delta) {
	c.Text += delta.Text
	c.Reasoning += delta.Reasoning
	c.TokenIDs = append(c.TokenIDs, delta.TokenIDs...)
	c.Logprobs = append(c.Logprobs, delta.Logprobs...)
	c.HiddenStates = append(c.HiddenStates, delta.HiddenStates...)
	c.FinishReason, c.MatchedStop = delta.FinishReason, delta.MatchedStop
pieces:
	for _, piece := range delta.ToolCalls {
		for i := range c.ToolCalls {
			if c.ToolCalls[i].Index == piece.Index {
				c.ToolCalls[i].Function.Arguments += piece.Function.Arguments
				continue pieces
			}
		}
		c.ToolCalls = append(c.ToolCalls, piece)
	}
}
