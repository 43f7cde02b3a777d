package inferry

import "sort"

// seen is what the reader has been given, so that attempts join into one stream.
type seen struct {
	nextSeq uint64
	choices map[uint32]*resumed
	count   int // Tokens, finishes, vectors and pieces of long prompts.
	best    int // The most that count has been: a job that starts again makes no progress below it.
}

type resumed struct {
	Index        uint32   `json:"index"`
	TokenIDs     []uint32 `json:"token_ids,omitempty"`
	FinishReason string   `json:"finish_reason,omitempty"`

	isBegun     bool // The worker may leave out its prompt.
	given, sent span // Of its prompt: what the reader has, and what this attempt has sent.
}

type span struct{ bytes, ids int }

// add numbers a frame for the reader. It returns false for one that is old or of an unknown type.
func (s *seen) add(frame *Frame) bool {
	switch {
	case frame.Prompt != nil:
		if !s.choice(frame.Prompt.Index).trim(frame.Prompt) {
			return false
		} else if frame.Prompt.More { // A short prompt comes even if the engine fails.
			s.count++
		}
	case frame.Delta != nil:
		choice := s.choice(frame.Delta.Index)
		choice.isBegun, choice.FinishReason = true, frame.Delta.FinishReason
		choice.TokenIDs = append(choice.TokenIDs, frame.Delta.TokenIDs...)
		if s.count += len(frame.Delta.TokenIDs); choice.FinishReason != "" {
			s.count++
		}
	case frame.Embedding != nil && !s.choice(frame.Embedding.Index).isBegun:
		input := s.choice(frame.Embedding.Index)
		input.isBegun, input.FinishReason = true, "stop"
		s.count++
	case frame.Start != nil && s.nextSeq == 0, frame.Done != nil:
	default:
		return false
	}
	s.best = greater(s.best, s.count)
	frame.Seq = s.nextSeq
	s.nextSeq++
	return true
}

// nextAttempt returns the job's resume.
func (s *seen) nextAttempt() (resume []*resumed) {
	for _, choice := range s.choices {
		if choice.sent = (span{}); choice.isBegun {
			resume = append(resume, choice)
		}
	}
	sort.Slice(resume, func(a, b int) bool { return resume[a].Index < resume[b].Index })
	return resume
}

func (s *seen) choice(index uint32) *resumed {
	if s.choices[index] == nil {
		s.choices[index] = &resumed{Index: index}
	}
	return s.choices[index]
}

// trim is for a prompt that was cut short: it comes again from its start, maybe in other pieces.
func (r *resumed) trim(piece *Prompt) (isNew bool) {
	given, sent := r.given, r.sent
	r.sent = span{sent.bytes + len(piece.Text), sent.ids + len(piece.TokenIDs)}
	r.given = span{greater(given.bytes, r.sent.bytes), greater(given.ids, r.sent.ids)}
	r.isBegun = r.isBegun || !piece.More
	piece.Text = piece.Text[lesser(given.bytes-sent.bytes, len(piece.Text)):]
	piece.TokenIDs = piece.TokenIDs[lesser(given.ids-sent.ids, len(piece.TokenIDs)):]
	piece.Logprobs = piece.Logprobs[lesser(given.ids-sent.ids, len(piece.Logprobs)):]
	return r.given != given || !piece.More
}
