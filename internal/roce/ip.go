package roce

import "net/netip"

const (
	ipv4Len = 20
	ipv6Len = 40
	udpLen  = 8

	protocolUDP  = 17
	dontFragment = 0x4000
	hopLimit     = 64
)

// putIP writes the IP header that carries a packet, and returns its length.
// An IPv4 header has DF set, and a zero ID and checksum.
func putIP(b *[ipv6Len]byte, src, dst netip.Addr, packetLen int) int {
	n := uint32(uint16(udpLen + packetLen + ICRCLen))
	if src.Is4() && dst.Is4() {
		be.PutUint32(b[0:], 0x45<<24|(ipv4Len+n)&0xffff)
		be.PutUint32(b[4:], dontFragment)
		be.PutUint32(b[8:], hopLimit<<24|protocolUDP<<16)
		*(*[4]byte)(b[12:]), *(*[4]byte)(b[16:]) = src.As4(), dst.As4()
		return ipv4Len
	}
	be.PutUint32(b[0:], 6<<28)
	be.PutUint32(b[4:], n<<16|protocolUDP<<8|hopLimit)
	*(*[16]byte)(b[8:]), *(*[16]byte)(b[24:]) = src.As16(), dst.As16()
	return ipv6Len
}

// checksum returns the Internet checksum of an IPv4 header.
func checksum(h []byte) uint16 {
	var sum uint32
	for i := 0; i < ipv4Len; i += 2 {
		sum += uint32(be.Uint16(h[i:]))
	}
	sum = sum&0xffff + sum>>16
	return ^uint16(sum + sum>>16)
}

// PutGRH writes the 40 bytes that precede a received datagram's payload: an
// IPv6 header, or 20 zeros and an IPv4 header. packetLen excludes the ICRC.
func PutGRH(grh *[40]byte, src, dst netip.Addr, packetLen int) {
	if putIP(grh, src, dst, packetLen) == ipv4Len {
		be.PutUint16(grh[10:], checksum(grh[:]))
		copy(grh[ipv4Len:], grh[:ipv4Len])
		clear(grh[:ipv4Len])
	}
}

// ParseGRH returns the addresses in the 40 bytes before a datagram's payload.
func ParseGRH(grh []byte) (src, dst netip.Addr, ok bool) {
	if len(grh) < ipv6Len {
		return src, dst, false
	}
	// Real adapters leave the bytes before an IPv4 header undefined, so only the
	// checksum can tell it from the end of an IPv6 header. A whole IPv6 header
	// for UDP still wins, since a peer's address can look like anything.
	v4 := grh[ipv4Len:]
	is6 := grh[0]>>4 == 6
	if v4[0] == 0x45 && (!is6 || grh[6] != protocolUDP && checksum(v4) == 0) {
		return netip.AddrFrom4([4]byte(v4[12:])), netip.AddrFrom4([4]byte(v4[16:])), true
	}
	if is6 {
		return netip.AddrFrom16([16]byte(grh[8:])).Unmap(), netip.AddrFrom16([16]byte(grh[24:])).Unmap(), true
	}
	return src, dst, false
}

// PathMTU returns the largest path MTU whose packets fit in IP packets of ipMTU
// bytes, and MinMTU if none does.
func PathMTU(ipMTU int, ipv6 bool) int {
	room := ipMTU - ipv4Len - udpLen - MaxHeaderLen - ICRCLen
	if ipv6 {
		room -= ipv6Len - ipv4Len
	}
	mtu := MaxMTU
	for mtu > MinMTU && mtu > room {
		mtu /= 2
	}
	return mtu
}
