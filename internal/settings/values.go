package settings

import (
	"fmt"
	"math"
	"math/big"
	"net"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode"
)

// squeeze drops every space from s and lowers its case.
func squeeze(s string) string { return strings.ToLower(strings.Join(strings.Fields(s), "")) }

// splitDigits matches a space inside a number, which squeeze must not hide.
var splitDigits = regexp.MustCompile(`[0-9.][\s\p{Z}]+[0-9.]`)

var sizeForm = regexp.MustCompile(`^([0-9]+(?:\.[0-9]+)?)(?:([kmgt])(?:i|ib|b)?|b)?$`)

// ParseSize reads a number of bytes: 65536, 64k, 64KiB, 1.5 MB. Every unit is a power of 1024.
func ParseSize(s string) (int, error) {
	m := sizeForm.FindStringSubmatch(squeeze(s))
	if m == nil || len(m[1]) > 40 || splitDigits.MatchString(s) {
		return 0, fmt.Errorf("%q is not a size such as 65536, 64k or 64KiB", s)
	}
	n, _ := new(big.Rat).SetString(m[1])
	if m[2] != "" {
		n.Mul(n, big.NewRat(1<<(10*(1+strings.Index("kmgt", m[2]))), 1))
	}
	if !n.IsInt() {
		return 0, fmt.Errorf("%q is not a whole number of bytes", s)
	}
	if !n.Num().IsInt64() || n.Num().Int64() > math.MaxInt {
		return 0, fmt.Errorf("the size %q is too large", s)
	}
	return int(n.Num().Int64()), nil
}

// ParseDuration reads a duration that is not negative: 250us, 2 MS, 1m30s.
func ParseDuration(s string) (time.Duration, error) {
	d, err := time.ParseDuration(squeeze(s))
	if err != nil || d < 0 || splitDigits.MatchString(s) {
		return 0, fmt.Errorf("%q is not a duration such as 250us, 2ms or 1.5s", s)
	}
	return d, nil
}

// ParseHostPort reads host:port, [::1]:7471 or :7471. The host is a name or an
// IP address without brackets, or is empty.
func ParseHostPort(s string) (host string, port uint16, err error) {
	text := strings.TrimSpace(s)
	if i := strings.LastIndexByte(text, ':'); i >= 0 {
		text = strings.TrimSpace(text[:i]) + ":" + strings.TrimSpace(text[i+1:])
	}
	host, portText, err := net.SplitHostPort(text)
	host = strings.TrimSpace(host)
	if err != nil || strings.ContainsFunc(host, unicode.IsSpace) {
		return "", 0, fmt.Errorf("%q is not an address such as host:7471, [::1]:7471 or :7471", s)
	}
	n, err := strconv.ParseUint(portText, 10, 16)
	if err != nil {
		return "", 0, fmt.Errorf("the port of %q is not a number from 0 to 65535", s)
	}
	// An interface's name, after the percent sign, keeps its case.
	if name, zone, ok := strings.Cut(host, "%"); ok {
		return strings.ToLower(name) + "%" + zone, uint16(n), nil
	}
	return strings.ToLower(host), uint16(n), nil
}

// ParseAddrs reads one or more local IP addresses, between commas or spaces.
func ParseAddrs(s string) ([]netip.Addr, error) {
	var addrs []netip.Addr
	for field := range strings.FieldsFuncSeq(s, func(r rune) bool { return r == ',' || unicode.IsSpace(r) }) {
		text := field
		if strings.HasPrefix(text, "[") && strings.HasSuffix(text, "]") {
			text = text[1 : len(text)-1]
		}
		a, err := netip.ParseAddr(text)
		if err != nil {
			return nil, fmt.Errorf("%q is not an IP address without a port", field)
		}
		addrs = append(addrs, a)
	}
	if addrs == nil {
		return nil, fmt.Errorf("%q holds no IP address", s)
	}
	return CleanAddrs(addrs)
}

// CleanAddrs returns addrs unmapped and without repeats, or an error for one
// that cannot be a port's own.
func CleanAddrs(addrs []netip.Addr) ([]netip.Addr, error) {
	var clean []netip.Addr
	for _, a := range addrs {
		a = a.Unmap()
		if !a.IsValid() || a.IsUnspecified() || a.IsMulticast() {
			return nil, fmt.Errorf("%v cannot be a device's address", a)
		}
		if !slices.Contains(clean, a) {
			clean = append(clean, a)
		}
	}
	return clean, nil
}

// ParseChoice returns the one of choices, which are in lower case, that s spells.
func ParseChoice(s string, choices ...string) (string, error) {
	if word := strings.ToLower(strings.TrimSpace(s)); slices.Contains(choices, word) {
		return word, nil
	}
	return "", fmt.Errorf("%q is not one of %s", s, strings.Join(choices, ", "))
}

// parseSwitch reads the usual words for on and off.
func parseSwitch(s string) (on, ok bool) {
	switch squeeze(s) {
	case "on", "1", "true", "yes":
		return true, true
	case "off", "0", "false", "no":
		return false, true
	}
	return false, false
}
