package inferry

import "fmt"

// Error says why a job has no whole answer. After failed attempts to recover, it is the last one's cause.
type Error struct {
	Code         int    `json:"code"` // As in HTTP.
	Kind         string `json:"kind"` // A stable word for the cause.
	Message      string `json:"message"`
	Param        string `json:"param,omitempty"` // The job's field at fault.
	Retryable    bool   `json:"retryable"`
	RetryAfterMs uint64 `json:"retry_after_ms,omitempty"`

	isLoss bool // Frames are missing, so a replay may mend it.
}

func (e *Error) Error() string {
	return fmt.Sprintf("inferry: %s (%d %s)", e.Message, e.Code, e.Kind)
}

const (
	kindNoWorker = "model_not_found"
	silent       = "the worker is silent"
	gap          = "some of the answer's frames are lost"
)

func noWorker(model string) *Error {
	return &Error{Code: 404, Kind: kindNoWorker, Message: fmt.Sprintf("no worker serves the model %q", model)}
}

func unavailable(message string, retryable bool) *Error {
	return &Error{Code: 503, Kind: "worker_unavailable", Message: message, Retryable: retryable}
}

func lost(message string) *Error {
	err := unavailable(message, true)
	err.isLoss = true
	return err
}

func badReply(cause any) *Error {
	return &Error{Code: 502, Kind: "bad_reply", Message: fmt.Sprint("the worker's reply can't be read: ", cause)}
}

func invalid(cause any) *Error {
	return &Error{Code: 400, Kind: "invalid_job", Message: fmt.Sprint(cause)}
}

// interrupted stands for the context's end, which call.run tells apart.
func interrupted() *Error {
	return &Error{Code: 504, Kind: "timeout", Message: "the job did not finish in time", Param: "timeout_ms"}
}
