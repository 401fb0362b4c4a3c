package pcap

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"sync"
	"time"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"github.com/gopacket/gopacket/pcapgo"

	"github.com/verbena-rdma/verbena/internal/roce"
)

const (
	snapLen = 1 << 18
	// foreignPort stands for the source port of a peer that is not our kin.
	foreignPort = 49152
	// The ECN field of the IP header.
	ect0, congested = 2, 3
)

// A file is a capture that any number of devices and processes append to. Each
// record is one write, so records do not mix and none waits in a buffer.
type file struct {
	mu       sync.Mutex
	f        *os.File // nil once closed
	err      error    // of the first write that failed
	datagram []byte
	frame    gopacket.SerializeBuffer
	record   bytes.Buffer
	writer   *pcapgo.Writer // to record
}

func openFile(name string) (*file, error) {
	c := &file{frame: gopacket.NewSerializeBuffer()}
	c.writer = pcapgo.NewWriterNanos(&c.record)
	if err := c.writer.WriteFileHeader(snapLen, layers.LinkTypeEthernet); err != nil {
		return nil, err
	}
	if err := putHeader(name, c.record.Bytes()); err != nil {
		return nil, err
	}
	var err error
	c.f, err = os.OpenFile(name, os.O_WRONLY|os.O_APPEND, 0)
	return c, err
}

// putHeader makes sure that the file begins with header. It needs no lock, since
// writers that race put the same bytes in the same place.
func putHeader(name string, header []byte) (err error) {
	f, err := os.OpenFile(name, os.O_RDWR|os.O_CREATE, 0o600) // packets carry keys and data
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, f.Close()) }()
	if info, err := f.Stat(); err != nil {
		return err
	} else if !info.Mode().IsRegular() {
		return fmt.Errorf("%s is not a regular file", name)
	}
	old := make([]byte, len(header))
	n, err := f.ReadAt(old, 0)
	switch {
	case err != nil && !errors.Is(err, io.EOF):
		return err
	case !bytes.HasPrefix(header, old[:n]):
		return fmt.Errorf("%s holds something other than a capture of ours: %w", name, os.ErrExist)
	case n == len(header):
		return nil
	}
	_, err = f.WriteAt(header, 0)
	return err
}

// An envelope is what a packet's frame says besides the packet.
type envelope struct {
	from, to       netip.Addr
	fromMAC, toMAC net.HardwareAddr
	foreign        bool
	congested      bool
	damage         int // one more than the bit to flip, or 0
}

func (c *file) write(e *envelope, pkt []byte) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.f == nil || c.err != nil || len(pkt) < roce.BTHLen {
		return
	}
	if c.encode(e, pkt) == nil { // it fails for what IP could not carry
		_, c.err = c.f.Write(c.record.Bytes())
	}
}

func (c *file) encode(e *envelope, pkt []byte) error {
	udp := layers.UDP{SrcPort: roce.Port, DstPort: roce.Port}
	if e.foreign {
		udp.SrcPort = foreignPort
	}
	from, to := e.addrs()
	flow := roce.NewFlow(netip.AddrPortFrom(from, uint16(udp.SrcPort)), netip.AddrPortFrom(to, roce.Port))
	c.datagram = append(append(c.datagram[:0], pkt...), make([]byte, roce.ICRCLen)...)
	flow.Seal(c.datagram, 0)
	if bit := e.damage - 1; bit >= 0 {
		c.datagram[bit/8] ^= 1 << (bit % 8)
	}

	const hopLimit = 64
	ecn := uint8(ect0)
	if e.congested {
		ecn = congested
	}
	eth := layers.Ethernet{SrcMAC: e.fromMAC, DstMAC: e.toMAC, EthernetType: layers.EthernetTypeIPv4}
	var ip interface {
		gopacket.NetworkLayer
		gopacket.SerializableLayer
	}
	if from.Is4() {
		ip = &layers.IPv4{Version: 4, TOS: ecn, Flags: layers.IPv4DontFragment, TTL: hopLimit,
			Protocol: layers.IPProtocolUDP, SrcIP: from.AsSlice(), DstIP: to.AsSlice()}
	} else {
		eth.EthernetType = layers.EthernetTypeIPv6
		ip = &layers.IPv6{Version: 6, TrafficClass: ecn, HopLimit: hopLimit,
			NextHeader: layers.IPProtocolUDP, SrcIP: from.AsSlice(), DstIP: to.AsSlice()}
	}
	if err := udp.SetNetworkLayerForChecksum(ip); err != nil {
		return err
	}
	options := gopacket.SerializeOptions{FixLengths: true, ComputeChecksums: true}
	if err := gopacket.SerializeLayers(c.frame, options, &eth, ip, &udp, gopacket.Payload(c.datagram)); err != nil {
		return err
	}
	frame := c.frame.Bytes()
	c.record.Reset()
	return c.writer.WritePacket(gopacket.CaptureInfo{Timestamp: time.Now(), CaptureLength: len(frame), Length: len(frame)}, frame)
}

// addrs returns two addresses of one family. Between processes there may be none.
func (e *envelope) addrs() (from, to netip.Addr) {
	from, to = e.from, e.to
	if !from.IsValid() {
		from = netip.AddrFrom4([4]byte{127, 0, 0, 1})
	}
	if !to.IsValid() {
		to = from
	}
	if from.Is4() != to.Is4() {
		return netip.AddrFrom16(from.As16()), netip.AddrFrom16(to.As16())
	}
	return from, to
}

func (c *file) close() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.f == nil {
		return nil
	}
	err := errors.Join(c.err, c.f.Close())
	c.f = nil
	return err
}
