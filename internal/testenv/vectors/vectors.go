// Package vectors loads the known answers in testdata/transforms.json, for the
// tests of every layer that transforms data.
package vectors

import (
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
)

// Transforms is the whole file.
type Transforms struct {
	Format      int
	XTS         []XTS
	CRC32C      []CRC32C
	CRC32CChain []CRC32CChain `json:"crc32c_chain"`
	T10DIF      []T10DIF
	BlockCRC    []BlockCRC `json:"block_crc"`
}

// Input is what all vectors have.
type Input struct {
	Name      string
	DataStart int `json:"data_start"`
	Length    int
}

// Data returns a new copy of the input bytes.
func (in Input) Data() []byte { return Pattern(in.DataStart, in.Length) }

// XTS is a run of data units. Both outputs come from the same input.
type XTS struct {
	Input
	KeyBits              int    `json:"key_bits"`
	KeyStart             int    `json:"key_start"`
	BlockSize            int    `json:"block_size"`
	TweakMode            string `json:"tweak_mode"` // "le" or "be"
	Tweak                Uint128
	TweakField           Hex `json:"tweak_field"` // Tweak in the byte order of TweakMode
	Encrypted, Decrypted Digest
}

// Key returns the data key followed by the tweak key.
func (v XTS) Key() []byte { return Pattern(v.KeyStart, v.KeyBits/4) }

// CRC32C is a transaction CRC over one key.
type CRC32C struct {
	Input
	Seed, Register uint32
	Field          Hex
}

// CRC32CChain is a transaction CRC over several keys.
type CRC32CChain struct {
	Input
	Parts     []int
	Seed      uint32
	Registers []uint32 // after each part
	Field     Hex
}

// T10DIF is a run of blocks with T10-DIF fields.
type T10DIF struct {
	Input
	BlockSize    int `json:"block_size"`
	Seed         uint16
	AppTag       uint16 `json:"app_tag"`
	RefTag       uint32 `json:"ref_tag"`
	RefIncrement bool   `json:"ref_increment"`
	Guards       []uint16
	Protected    Digest // each block followed by its field
}

// BlockCRC is a run of blocks with a CRC each.
type BlockCRC struct {
	Input
	Type        string // "crc32", "crc32c" or "crc64"
	BlockSize   int    `json:"block_size"`
	SeedAllOnes bool   `json:"seed_all_ones"`
	Fields      []Hex
}

// Hex is a byte string that the file gives in hexadecimal.
type Hex []byte

// UnmarshalText decodes the digits.
func (h *Hex) UnmarshalText(text []byte) (err error) {
	*h, err = hex.AppendDecode(nil, text)
	return err
}

// Uint128 is a number that the file gives as "0x…".
type Uint128 struct{ Lo, Hi uint64 }

// UnmarshalText decodes the digits.
func (u *Uint128) UnmarshalText(text []byte) (err error) {
	digits := strings.TrimPrefix(string(text), "0x")
	cut := max(0, len(digits)-16)
	if u.Hi, err = strconv.ParseUint("0"+digits[:cut], 16, 64); err != nil {
		return err
	}
	u.Lo, err = strconv.ParseUint(digits[cut:], 16, 64)
	return err
}

// A Digest stands for a long output.
type Digest struct {
	Length                  int
	SHA256, First32, Last32 Hex
}

// Check returns an error unless got is the output.
func (d Digest) Check(got []byte) error {
	if sum := sha256.Sum256(got); len(got) == d.Length && string(sum[:]) == string(d.SHA256) {
		return nil
	}
	n := min(32, len(got))
	return fmt.Errorf("got %d bytes %x…%x, want %d bytes %x…%x",
		len(got), got[:n], got[len(got)-n:], d.Length, d.First32, d.Last32)
}

// Pattern returns the n bytes from which the vectors make data and keys.
func Pattern(start, n int) []byte {
	b := make([]byte, n)
	for i := range b {
		b[i] = byte(start + 7*i + 13*(i/256))
	}
	return b
}

// Load reads the file from the nearest testdata directory that has it, at or
// above the test's own.
func Load(t testing.TB) Transforms {
	t.Helper()
	var v Transforms
	data, err := readUpwards(filepath.Join("testdata", "transforms.json"))
	if err == nil {
		err = json.Unmarshal(data, &v)
	}
	if err != nil {
		t.Fatalf("loading the transform vectors: %v", err)
	}
	if v.Format != 1 {
		t.Fatalf("the transform vectors have format %d, want 1", v.Format)
	}
	for i := range v.CRC32CChain {
		chain := &v.CRC32CChain[i]
		chain.Length = 0
		for _, n := range chain.Parts {
			chain.Length += n
		}
	}
	return v
}

func readUpwards(name string) ([]byte, error) {
	dir, err := os.Getwd()
	if err != nil {
		return nil, err
	}
	for {
		data, err := os.ReadFile(filepath.Join(dir, name))
		if !os.IsNotExist(err) || dir == filepath.Dir(dir) {
			return data, err
		}
		dir = filepath.Dir(dir)
	}
}
