package host

import (
	"maps"
	"math"
	"net/netip"
	"os"
	"slices"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/link/shm"
	"github.com/verbena-rdma/verbena/internal/mad"
)

// Offsets in a packet. All but the first are for a packet to QP 1.
const (
	destQPAt      = 4 // in the low 24 bits of a word
	madKindAt     = madAt + 16
	localCommAt   = madAt + 24 // the request's ID in a SIDR reply
	remoteCommAt  = madAt + 28
	servicePortAt = madAt + 36 // the low word of a request's service ID
)

// maxSteeredServices keeps a filter within the kernel's 4,096 instructions.
const maxSteeredServices = 512

// A census says who has what on one address. Devices appear by their numbers.
type census struct {
	members  []int
	index    map[int]uint32
	lots     map[uint32]int
	services map[uint32]int // by space<<16 | port
}

func takeCensus(node *shm.Node, addr netip.Addr) (*census, error) {
	names, err := node.List()
	c := &census{index: map[int]uint32{}, lots: map[uint32]int{}, services: map[uint32]int{}}
	here := addr.String()
	for _, name := range names {
		number := func(i int) uint32 {
			n, _ := strconv.ParseUint(name[i], 10, 16)
			return uint32(n)
		}
		device := int(number(len(name) - 1))
		switch {
		case len(name) == 3 && name[0] == "lot":
			c.lots[number(1)%lotCount] = device
		case len(name) < 3 || name[1] != here:
		case len(name) == 3 && name[0] == "at" && len(c.members) < shm.MaxDevices:
			c.members = append(c.members, device)
		case len(name) == 4 && name[0] == "index":
			c.index[device] = number(2)
		case len(name) == 5 && name[0] == "port" && len(c.services) < maxSteeredServices:
			c.services[number(2)<<16|number(3)] = device
		}
	}
	return c, err
}

// filter returns the classic BPF program that gives a packet's socket.
func (c *census) filter() []unix.SockFilter {
	const (
		loadWord, loadHalf = unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, unix.BPF_LD | unix.BPF_H | unix.BPF_ABS
		and, shift         = unix.BPF_ALU | unix.BPF_AND, unix.BPF_ALU | unix.BPF_RSH
		ifEqual, ifAtLeast = unix.BPF_JMP | unix.BPF_JEQ, unix.BPF_JMP | unix.BPF_JGE
		skip, returnLoaded = unix.BPF_JMP | unix.BPF_JA, unix.BPF_RET | unix.BPF_A
	)
	// table returns the socket of the device that has the loaded value, or else
	// one beyond the list, which leaves the choice to the kernel.
	table := func(owners map[uint32]int) (program []unix.SockFilter) {
		for _, value := range slices.Sorted(maps.Keys(owners)) {
			if index, ok := c.index[owners[value]]; ok {
				program = append(program, unix.SockFilter{Code: ifEqual, K: value, Jf: 1}, unix.SockFilter{Code: unix.BPF_RET, K: index})
			}
		}
		return append(program, unix.SockFilter{Code: unix.BPF_RET, K: math.MaxUint32})
	}
	byLot := append([]unix.SockFilter{{Code: and, K: qpnMask}, {Code: shift, K: lotShift}}, table(c.lots)...)
	return slices.Concat([]unix.SockFilter{
		{Code: loadWord, K: destQPAt},
		{Code: and, K: qpnMask},
		{Code: ifAtLeast, K: probeQP, Jf: 2},
		{Code: and, K: qpnMask &^ probeQP},
		{Code: returnLoaded},
		{Code: ifEqual, K: mad.QPN, Jf: 9}, // to byLot
		{Code: loadHalf, K: madKindAt},
		{Code: ifEqual, K: uint32(mad.REQ), Jt: 1},
		{Code: ifEqual, K: uint32(mad.SIDRREQ), Jf: 2},
		{Code: loadWord, K: servicePortAt},
		{Code: skip, K: uint32(4 + len(byLot))}, // to the services
		{Code: ifEqual, K: uint32(mad.SIDRREP), Jf: 2},
		{Code: loadWord, K: localCommAt},
		{Code: skip, K: 1},
		{Code: loadWord, K: remoteCommAt},
	}, byLot, table(c.services))
}

// attach sets the filter for all the sockets on fd's port.
func attach(fd int, filter []unix.SockFilter) error {
	program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	return os.NewSyscallError("SO_ATTACH_REUSEPORT_CBPF", unix.SetsockoptSockFprog(fd, unix.SOL_SOCKET, unix.SO_ATTACH_REUSEPORT_CBPF, &program))
}
