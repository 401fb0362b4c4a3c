package verbena

import (
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// The types of the data path are declared both here and in the driver, with
// one layout, so that users see real documentation and batches cross without a
// copy. TestLayouts holds the two declarations together.

func castSlice[To, From any](s []From) []To {
	return unsafe.Slice((*To)(unsafe.Pointer(unsafe.SliceData(s))), len(s))
}

func driverRequests(s []Request) []driver.Request          { return castSlice[driver.Request](s) }
func driverReceives(s []Receive) []driver.Receive          { return castSlice[driver.Receive](s) }
func driverCompletions(s []Completion) []driver.Completion { return castSlice[driver.Completion](s) }

func (r *Request) driver() *driver.Request { return (*driver.Request)(unsafe.Pointer(r)) }

func publicCounters(c driver.Counters) Counters { return *(*Counters)(unsafe.Pointer(&c)) }
