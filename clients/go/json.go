package inferry

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"math"
)

// decode returns no frame for an object with no type, which is a JetStream receipt.
func decode(data []byte) (*Frame, *Error) {
	var head *struct {
		Type *string
		Seq  *uint64
	}
	switch err := json.Unmarshal(data, &head); {
	case err != nil:
		return nil, badReply(err)
	case head != nil && head.Type == nil:
		return nil, nil
	case head == nil || head.Seq == nil:
		return nil, badReply("it has no seq")
	}
	frame := &Frame{Type: *head.Type, Seq: *head.Seq, size: len(data)}
	var ping struct{ Control string }
	var err error
	if body := frame.body(); body != nil {
		err = json.Unmarshal(data, body)
	} else if frame.Type == "ping" {
		err = json.Unmarshal(data, &ping)
	}
	if err != nil {
		return nil, badReply(err)
	}
	if frame.failure != nil && frame.failure.Code == 0 {
		return nil, badReply("an error has no code")
	}
	if frame.control = ping.Control; frame.Start != nil {
		frame.control = frame.Start.Control
	}
	if !isSafe(frame.control) {
		return nil, badReply("its control is no subject")
	}
	return frame, nil
}

// body points to the field that Type names, so that other types' names count as unknown fields.
func (f *Frame) body() any {
	switch f.Type {
	case "start":
		return &f.Start
	case "prompt":
		return &f.Prompt
	case "delta":
		return &f.Delta
	case "embedding":
		return &f.Embedding
	case "done":
		return &f.Done
	case "error":
		return &f.failure
	}
	return nil
}

// MarshalJSON writes the frame as it is on the wire.
func (f Frame) MarshalJSON() ([]byte, error) {
	body, err := json.Marshal(f.body())
	if err == nil && body[0] != '{' {
		err = fmt.Errorf("inferry: a frame of type %q has no such field set", f.Type)
	}
	if err != nil {
		return nil, err
	}
	return fmt.Appendf(nil, `{"type":%q,"seq":%d,%s`, f.Type, f.Seq, body[1:]), nil
}

// MarshalJSON writes a list of numbers, as on the wire, where Go would write base64.
func (b TokenBytes) MarshalJSON() ([]byte, error) {
	return bytes.ReplaceAll(fmt.Append(nil, []byte(b)), []byte(" "), []byte(",")), nil
}

// UnmarshalJSON reads a list of numbers, or base64 of little-endian floats.
func (v *Vector) UnmarshalJSON(data []byte) error {
	if !bytes.HasPrefix(data, []byte(`"`)) {
		return json.Unmarshal(data, (*[]float32)(v))
	}
	var raw []byte
	if err := json.Unmarshal(data, &raw); err != nil || len(raw)%4 != 0 {
		return errors.New("a vector is not base64 of 32-bit floats")
	}
	*v = make(Vector, len(raw)/4)
	for i := range *v {
		(*v)[i] = math.Float32frombits(binary.LittleEndian.Uint32(raw[4*i:]))
	}
	return nil
}

// encode leaves <, > and & alone: Go's escapes would make markup six times as large.
func encode(value any) ([]byte, error) {
	var buffer bytes.Buffer
	encoder := json.NewEncoder(&buffer)
	encoder.SetEscapeHTML(false)
	err := encoder.Encode(value)
	return buffer.Bytes(), err
}
